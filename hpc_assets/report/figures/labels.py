"""Labels that do not cover one another."""

from collections.abc import Mapping, Sequence
from math import ceil

import numpy as np
from numpy.typing import ArrayLike

from hpc_assets.report.figures.colours import GREY, INK
from hpc_assets.report.figures.fonts import SMALL, shortened, width_of
from hpc_assets.report.figures.sheet import Floats, Sheet

_LINE = 0.105
"""Inches that a line of the smallest digits needs."""
_LEAST_PITCH, _LONGEST_NAME = 0.125, 1.9


def free_places(
    points: Floats, sizes: Floats, box: Sequence[float], clear: ArrayLike = 0
) -> Floats:
    """For each point in turn, the nearest centre in `box` at which a label of its size is free.

    Points after the last size get no label. No label comes within `clear` of any point, unless
    that is 0.
    """
    turns = np.arange(4000)
    # A sunflower's seeds: an even cover of the plane, by rising distance.
    spiral = 0.025 * np.sqrt(turns) * np.exp(-1j * turns * np.pi * (3 - np.sqrt(5)))
    offsets = np.c_[spiral.real, spiral.imag]
    corner, extent = np.array(box[:2]), np.array(box[2:])
    radii = np.broadcast_to(np.asarray(clear, dtype=float), len(points))
    centres, halves = points[radii > 0], np.c_[radii, radii][radii > 0]
    places = points[: len(sizes)].copy()
    for at, half in enumerate(sizes / 2):
        for near in np.split(offsets, [50, 500]):
            tried = np.clip(points[at] + near, corner + half, corner + extent - half)
            is_free = ~(np.abs(tried[:, None] - centres) < halves + half).all(axis=2).any(axis=1)
            if is_free.any():
                places[at] = tried[is_free.argmax()]
                break
        centres, halves = np.vstack([centres, places[at]]), np.vstack([halves, half])
    return places


def label_points(
    sheet: Sheet, points: Floats, labels: Sequence[str], box: Sequence[float], clear: ArrayLike
) -> None:
    """Labels beside the first points, with a line to each, and clear of all the points."""
    if not labels:
        return
    sizes = np.array([(width_of(label, SMALL + 0.5) + 0.06, 0.15) for label in labels])
    places = free_places(points, sizes, box, clear)
    points = points[: len(labels)]
    ends = np.clip(points, places - sizes / 2 + 0.02, places + sizes / 2 - 0.02)
    sheet.lines(list(np.stack([points, ends], axis=1)), INK, 0.4)
    for (x, y), label in zip(places, labels, strict=True):
        sheet.text(x, y, label, size=SMALL + 0.5, ha="center")


def number_columns(
    sheet: Sheet,
    left: float,
    width: float,
    numbers: Sequence[int],
    above: bool = False,
    title: str = "",
    names: Mapping[int, str] | None = None,
) -> None:
    """Numbers equal columns at `sheet.y`, turned and then staggered as they narrow.

    Their `names` hang below, if the columns are wide enough.
    """
    pitch, longest = width / len(numbers), width_of(str(max(numbers)), SMALL)
    upright = pitch < longest + 0.03
    tiers = ceil(_LINE * 0.9 / pitch) if upright else 1
    step = (longest if upright else _LINE) + 0.05
    edge, outwards = (sheet.y + tiers * step + 0.03, -1) if above else (sheet.y, 1)
    stems = []
    for at, number in enumerate(numbers):
        x, reach = left + (at + 0.5) * pitch, at % tiers * step + 0.03
        stems.append([(x, edge), (x, edge + outwards * reach)])
        y = edge + outwards * (reach + step / 2)
        sheet.text(x, y, str(number), size=SMALL - 0.5 * upright, ha="center", upright=upright)
    sheet.lines(stems, GREY, 0.5)
    sheet.y += tiers * step + 0.03
    if names and pitch >= _LEAST_PITCH:
        _name_columns(sheet, left, pitch, [names.get(number, "") for number in numbers])
    if title:
        sheet.text(left + width / 2, sheet.y + 0.12, title, ha="center")
        sheet.y += 0.22


def _name_columns(sheet: Sheet, left: float, pitch: float, names: Sequence[str]) -> None:
    names = [shortened(name, _LONGEST_NAME, SMALL, at_end=True) for name in names]
    for at, name in enumerate(names):
        if name:
            middle = sheet.y + 0.03 + width_of(name, SMALL) / 2
            sheet.text(
                left + (at + 0.5) * pitch, middle, name, size=SMALL, ha="center", upright=True
            )
    sheet.y += max(width_of(name, SMALL) for name in names) + 0.06
