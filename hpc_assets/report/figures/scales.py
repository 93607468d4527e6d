"""Axes and series that several figures share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np

from hpc_assets.report.figures import colours
from hpc_assets.report.figures.fonts import SMALL
from hpc_assets.report.figures.sheet import Sheet, Style, dot

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.colors import Colormap

_MODELS = {
    "hpc": (colours.BLUE, "o"),
    "clinical": (colours.ORANGE, "s"),
    "site": (colours.GREY, "D"),
    "combined": (colours.INK, "P"),
}
_ARM_COLOURS = (colours.GREEN, colours.PURPLE, colours.SKY, colours.RED)
_RATIO_STEPS = ((1, 1.25, 1.5, 2, 3, 4, 5, 6, 8), (1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,))


def model_dots(models: Iterable[str]) -> dict[str, Style]:
    arms = zip(cycle(_ARM_COLOURS), cycle("^vPX"), strict=False)
    ordered = sorted(set(models), key=lambda model: (not model.startswith("hpc"), model))
    return {model: dot(*(_MODELS.get(model) or next(arms))) for model in ordered}


def ratio_axis(axes: Axes, low: float, high: float) -> None:
    """A log x axis with plain numbers: matplotlib's own labels are mathtext."""
    axes.set_xscale("log")
    axes.minorticks_off()
    decades = 10.0 ** np.arange(np.floor(np.log10(low)), np.ceil(np.log10(high)) + 1)
    for steps in _RATIO_STEPS:
        ticks = [tick for tick in np.outer(decades, steps).ravel() if low <= tick <= high]
        if len(ticks) <= 7:
            break
    ticks = ticks[:: len(ticks) // 6 + 1] if len(ticks) > 7 else ticks
    if len(ticks) < 2:
        ticks = [float(f"{tick:.3g}") for tick in np.geomspace(low, high, 5)[1:-1]]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_xlim(low, high)


def spaced(values: Sequence[float], most: int) -> list[int]:
    """The positions of those rising values that can be labelled where `most` labels fit."""
    kept = [0]
    for at, value in enumerate(values):
        if at and value - values[kept[-1]] >= (values[-1] - values[0]) / most:
            kept.append(at)
    return kept


def colour_bar(
    sheet: Sheet, left: float, top: float, colours: Colormap, title: str, labels: Sequence[str]
) -> None:
    """1.6 inches wide and 0.5 high, with the labels evenly along it."""
    sheet.text(left + 0.8, top + 0.06, title, size=SMALL + 0.5, ha="center")
    bar = sheet.axes(left, 1.6, 0.13, top + 0.17, bare=True)
    bar.imshow(np.linspace(0, 1, 128)[None], cmap=colours, aspect="auto")
    for x, label in zip(np.linspace(left, left + 1.6, len(labels)), labels, strict=True):
        sheet.text(x, top + 0.41, label, size=SMALL, ha="center")
