"""A figure of the report's width, laid out in inches from its top left corner.

Nothing is placed by a layout engine, whose passes over the text cost more than the drawing.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hpc_assets.report.figures.colours import INK, MUTED, RED
from hpc_assets.report.figures.fonts import LARGE, NORMAL, shortened, width_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.text import Text

WIDTH = 11.0
LEFT = 0.2
RIGHT = WIDTH - LEFT
BELOW_AXES = 0.55
"""Room for tick labels and an axis label."""
_KEY_TITLE = 1.2

Floats = NDArray[np.float64]
Style = Mapping[str, Any]
"""Keywords of a matplotlib line."""


class Heading(NamedTuple):
    title: str
    subtitle: str
    is_synthetic: bool


def dot(colour: str, marker: str = "o", hollow: bool = False, size: float = 6) -> Style:
    face = "white" if hollow else colour
    return {"color": colour, "marker": marker, "mfc": face, "ms": size, "mew": 1.1, "ls": "none"}


def dashed(colour: str = MUTED) -> Style:
    return {"color": colour, "ls": (0, (4, 3)), "lw": 0.9}


class Sheet:
    """Grows downwards: `y` is where the next part goes."""

    def __init__(self, heading: Heading) -> None:
        from matplotlib.figure import Figure
        from matplotlib.transforms import Affine2D, BboxTransformTo, ScaledTranslation

        self.figure = Figure(figsize=(WIDTH, 1))
        to_top = ScaledTranslation(0, 1, BboxTransformTo(self.figure.bbox))
        self.inches = Affine2D().scale(1, -1) + self.figure.dpi_scale_trans + to_top
        self._boxes: dict[Axes, tuple[float, float, float, float]] = {}
        self.text(LEFT, 0.27, heading.title, size=12.5, bold=True, room=RIGHT - LEFT - 1.3)
        self.y = 0.5
        if heading.subtitle:
            self.text(LEFT, 0.53, heading.subtitle, colour=MUTED, room=RIGHT - LEFT)
            self.y = 0.75
        if heading.is_synthetic:
            stamp = self.text(RIGHT - 0.05, 0.27, "synthetic data", ha="right", colour=RED)
            stamp.set_bbox({"boxstyle": "round,pad=0.3", "fc": "white", "ec": RED, "lw": 0.8})

    def text(
        self,
        x: float,
        y: float,
        text: str,
        *,
        size: float = NORMAL,
        ha: str = "left",
        colour: str = INK,
        bold: bool = False,
        room: float = WIDTH,
        upright: bool = False,
    ) -> Text:
        """One line, centred on `y`, and cut to `room` inches."""
        return self.figure.text(
            x,
            y,
            shortened(text, room, size, bold),
            transform=self.inches,
            size=size,
            ha=ha,
            va="center" if upright else "center_baseline",
            color=colour,
            weight="bold" if bold else "normal",
            rotation=90 if upright else 0,
            zorder=5,
        )

    def plot(self, x: ArrayLike, y: ArrayLike, style: Style) -> None:
        from matplotlib.lines import Line2D

        line = Line2D(np.atleast_1d(x), np.atleast_1d(y), transform=self.inches, **style)
        self.figure.add_artist(line)

    def lines(self, paths: Sequence[ArrayLike], colour: str = MUTED, width: float = 0.6) -> None:
        from matplotlib.collections import LineCollection

        lines = LineCollection(paths, colors=colour, linewidths=width, transform=self.inches)
        self.figure.add_artist(lines)

    def box(
        self, left: float, top: float, width: float, height: float, fill: str, edge: str = "none"
    ) -> None:
        from matplotlib.patches import Rectangle

        box = Rectangle((left, top), width, height, fc=fill, ec=edge, lw=0.8, zorder=-1)
        box.set_transform(self.inches)
        self.figure.add_artist(box)

    def axes(
        self, left: float, width: float, height: float, top: float | None = None, bare: bool = False
    ) -> Axes:
        axes = self.figure.add_axes((0, 0, 1, 1), facecolor="none")
        self._boxes[axes] = (left, self.y if top is None else top, width, height)
        if bare:
            axes.set_axis_off()
        return axes

    def panels(self, titles: Sequence[str], height: float, columns: int = 0) -> list[Axes]:
        """Titled axes of one size, in rows that fill the width."""
        columns = columns or len(titles)
        pitch, panels = (RIGHT - LEFT) / columns, []
        for first in range(0, len(titles), columns):
            top = self.y + 0.35
            for column, title in enumerate(titles[first : first + columns]):
                left, width = LEFT + column * pitch + 0.7, pitch - 0.85
                self.text(left, self.y + 0.15, title, size=LARGE, bold=True, room=width + 0.1)
                panels.append(self.axes(left, width, height, top))
            self.y = top + height + BELOW_AXES
        return panels

    def key(self, entries: Sequence[tuple[str, Style]], title: str = "") -> None:
        """A legend across the sheet, on as many lines as it needs."""
        start, self.y = LEFT + (_KEY_TITLE if title else 0), self.y + 0.12
        if title:
            self.text(LEFT, self.y, title, bold=True, room=_KEY_TITLE)
        x = start
        for label, style in entries:
            width = min(width_of(label), 5)
            if x + 0.36 + width > RIGHT:
                x, self.y = start, self.y + 0.22
            self.plot([x, x + 0.14, x + 0.28], [self.y] * 3, {**style, "markevery": [1]})
            self.text(x + 0.36, self.y, label, room=width)
            x += width + 0.6
        self.y += 0.2

    def place_of(self, axes: Axes, points: ArrayLike) -> Floats:
        """Where data lie on the sheet, once the axes' limits are set."""
        left, top, width, height = self._boxes[axes]
        shares = (axes.transScale + axes.transLimits).transform(np.reshape(points, (-1, 2)))
        return np.asarray((left, top + height) + shares * (width, -height), dtype=np.float64)

    def box_of(self, axes: Axes) -> tuple[float, float, float, float]:
        """Left, top, width and height."""
        return self._boxes[axes]

    def finish(self) -> Figure:
        total = float(np.ceil((self.y + 0.1) * 10) / 10)
        self.figure.set_size_inches(WIDTH, total)
        for axes, (left, top, width, height) in self._boxes.items():
            bottom = total - top - height
            axes.set_position((left / WIDTH, bottom / total, width / WIDTH, height / total))
        return self.figure
