"""A heatmap of features against HPCs, clustered both ways."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hpc_assets.report.figures.colours import DIRECTIONS, GREY, INK
from hpc_assets.report.figures.fonts import SMALL, width_of
from hpc_assets.report.figures.labels import explain_marks, number_columns
from hpc_assets.report.figures.numbers import number
from hpc_assets.report.figures.scales import colour_bar
from hpc_assets.report.figures.sheet import LEFT, RIGHT, Floats, Heading, Sheet, Style, dot

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NULL = "#b4b4b4"
_TREE = 0.6
_WIDEST_LABEL = 3.1
_WIDEST_CELL = 0.45
_LEAST_ROW = 0.135
_ROWS_NUMBERED_TWICE = 40
_DARK = 0.62
"""Beyond this share of the scale, a cell needs a white mark."""


def draw_heatmap(
    cells: pl.DataFrame,
    scale: str,
    marks: Sequence[str],
    directions: pl.DataFrame,
    names: Mapping[int, str],
    cautions: Mapping[int, str] | None = None,
    *,
    heading: Heading,
) -> Figure:
    """`cells` has `feature`, `hpc`, `value`, and a flag `mark_0`, `mark_1` for each of `marks`.

    `cautions` has the signs that follow the numbers of unstable and owned HPCs.
    """
    from matplotlib import colormaps

    features, hpcs, values, flags = _matrices(cells, len(marks))
    rows, row_tree = _ward(values)
    columns, column_tree = _ward(values.T)
    values, flags = values[rows][:, columns], flags[:, rows][:, :, columns]
    features, hpcs = [features[at] for at in rows], [hpcs[at] for at in columns]

    left = LEFT + _TREE + 0.03
    labels = min(max(width_of(feature, SMALL) for feature in features), _WIDEST_LABEL)
    across = min((RIGHT - left - max(labels, 0.6) - 0.08) / len(hpcs), _WIDEST_CELL)
    down = float(np.clip(5 / len(features), _LEAST_ROW, 0.28))
    width, height, cell = across * len(hpcs), down * len(features), 72 * min(across, down, 0.16)
    limit = max(np.ceil(10 * np.nanmax(np.abs(values))) / 10, 0.1)
    shades = colormaps["RdBu_r"].with_extremes(bad=_NULL)

    sheet = Sheet(heading)
    key = [(label, _mark(at, 11.5, INK)) for at, label in enumerate(marks)]
    if np.isnan(values).any():
        key.append(("No value", dot(_NULL, "s", size=8)))
    if not directions.is_empty():
        key += [
            (name.capitalize(), dot(colour, "s", size=8)) for name, colour in DIRECTIONS.items()
        ]
    ends = [number(-limit, 1), "0", number(limit, 1)]
    colour_bar(sheet, RIGHT - 1.8, sheet.y - 0.1, shades, scale, ends)
    sheet.key(key)
    sheet.y += 0.15
    sheet.y += _TREE
    sheet.lines([(left, sheet.y) + link * (across, -_TREE) for link in column_tree])
    sheet.y += 0.03
    if not directions.is_empty():
        _direction_strip(sheet, left, across, hpcs, dict(directions.rows()))
    if len(features) > _ROWS_NUMBERED_TWICE:
        number_columns(sheet, left, width, hpcs, above=True, marks=cautions)

    axes = sheet.axes(left, width, height, bare=True)
    axes.pcolormesh(values, cmap=shades, vmin=-limit, vmax=limit, rasterized=True)
    axes.set(xlim=(0, len(hpcs)), ylim=(len(features), 0))
    is_dark = np.abs(values) > _DARK * limit
    for at, is_marked in enumerate(flags):
        for colour, is_on in ((INK, ~is_dark), ("white", is_dark)):
            y, x = np.nonzero(is_marked & is_on)
            axes.plot(x + 0.5, y + 0.5, rasterized=len(x) > 1000, **_mark(at, cell, colour))
    sheet.lines([(left - 0.03, sheet.y) + link[:, ::-1] * (-_TREE, down) for link in row_tree])
    for at, feature in enumerate(features):
        middle = sheet.y + (at + 0.5) * down
        sheet.text(left + width + 0.06, middle, feature, size=SMALL, room=_WIDEST_LABEL)
    sheet.y += height
    number_columns(sheet, left, width, hpcs, title="HPC", names=names, marks=cautions)
    explain_marks(sheet, cautions or {}, hpcs)
    return sheet.finish()


def _matrices(
    cells: pl.DataFrame, n_marks: int
) -> tuple[list[str], list[int], Floats, NDArray[np.bool_]]:
    features, hpcs = (cells[name].unique().sort().to_list() for name in ("feature", "hpc"))
    row, column = (cells[name].rank("dense").to_numpy() - 1 for name in ("feature", "hpc"))
    values = np.full((len(features), len(hpcs)), np.nan)
    values[row, column] = cells["value"].to_numpy()
    flags = np.zeros((n_marks, *values.shape), bool)
    for at in range(n_marks):
        flags[at, row, column] = cells[f"mark_{at}"].to_numpy()
    return features, hpcs, values, flags


def _ward(values: Floats) -> tuple[list[int], list[Floats]]:
    """The order of the rows, and the tree's links: across in rows, and up from 0 to 1."""
    from scipy.cluster.hierarchy import dendrogram, linkage
    from scipy.spatial.distance import pdist

    if len(values) < 2:
        return [0], []
    tree = dendrogram(linkage(pdist(np.nan_to_num(values)), "ward"), no_plot=True)
    # scipy puts the leaves 10 apart.
    across, up = np.array(tree["icoord"]) / 10, np.array(tree["dcoord"])
    return tree["leaves"], list(np.stack([across, up / (up.max() or 1)], axis=2))


def _mark(which: int, cell: float, colour: str) -> Style:
    """A dot or a ring for a cell of so many points. The ring fits round the dot."""
    if which == 0:
        return {**dot(colour, size=max(0.27 * cell, 1.8)), "mew": 0}
    return {**dot(colour, size=0.68 * cell), "mfc": "none", "mew": 0.7}


def _direction_strip(
    sheet: Sheet, left: float, across: float, hpcs: Sequence[int], directions: dict[int, str]
) -> None:
    for at, hpc in enumerate(hpcs):
        fill = DIRECTIONS.get(directions[hpc], GREY)
        sheet.box(left + at * across, sheet.y, across, 0.14, fill, "white")
    sheet.text(left + len(hpcs) * across + 0.06, sheet.y + 0.07, "Direction", size=SMALL, bold=True)
    sheet.y += 0.18
