"""A table with a column of estimates and their intervals."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hpc_assets.report.figures.colours import BAND, BLUE, INK, MUTED
from hpc_assets.report.figures.fonts import NORMAL, width_of
from hpc_assets.report.figures.scales import ratio_axis
from hpc_assets.report.figures.sheet import BELOW_AXES, LEFT, RIGHT, Sheet, Style, dashed, dot

_ROW = 0.26
_GAP = 0.22
WIDEST_LABEL = 2.5
_NARROWEST_PLOT = 2.8


class Row(NamedTuple):
    labels: Sequence[str]
    """Left of the plot. A row with a first label starts a group."""
    numbers: Sequence[str] = ()
    """Right of the plot."""
    estimate: float | None = None
    low: float | None = None
    high: float | None = None
    style: Style = dot(BLUE, "s")
    is_muted: bool = False
    is_heading: bool = False
    """Its one label heads the rows below. Groups then start only at such rows."""


def forest(
    sheet: Sheet,
    header: Row,
    rows: Sequence[Row],
    *,
    axis: str,
    null: float | None,
    log: bool = False,
    farthest: float = 100,
    ends: tuple[float, float] | None = None,
) -> None:
    """`null` is the value that means no effect. A log axis ends by `farthest` either way."""
    header = header._replace(is_heading=True)
    lefts, rights = _column_edges([header, *rows])
    top = sheet.y + _ROW + 0.04
    _write(sheet, header, sheet.y + _ROW / 2, lefts, rights)
    sheet.lines([[(LEFT, top), (RIGHT, top)]], INK, 0.8)
    has_headings = rows[0].is_heading
    groups = np.cumsum([row.is_heading if has_headings else bool(row.labels[0]) for row in rows])
    for at, row in enumerate(rows):
        _write(sheet, row, top + (at + 0.5) * _ROW, lefts, rights)
    for group in range(2, groups[-1] + 1, 2):
        within = np.flatnonzero(groups == group)
        sheet.box(LEFT, top + within[0] * _ROW, RIGHT - LEFT, len(within) * _ROW, BAND)

    axes = sheet.axes(lefts[-1], rights[0] - lefts[-1], len(rows) * _ROW, top)
    least, most = ends or _limits(rows, null, log, farthest)
    if log:
        ratio_axis(axes, least, most)
    else:
        axes.locator_params(axis="x", nbins=6)
    axes.set(xlim=(least, most), ylim=(len(rows) - 0.5, -0.5), yticks=[], xlabel=axis)
    axes.spines["left"].set_visible(False)
    if null is not None:
        axes.axvline(null, **dashed())
    for at, row in enumerate(rows):
        if row.estimate is None:
            continue
        colour, marks = row.style["color"], [row.estimate]
        if row.low is not None or row.high is not None:
            marks += [-np.inf if row.low is None else row.low]
            marks += [np.inf if row.high is None else row.high]
            axes.plot(np.clip(marks[1:], least, most), [at, at], color=colour)
        for end, arrow, is_cut in (
            (least, "<", min(marks) < least),
            (most, ">", max(marks) > most),
        ):
            if is_cut:
                axes.plot(end, at, clip_on=False, **dot(colour, arrow, size=5))
        if least <= row.estimate <= most:
            axes.plot(row.estimate, at, **row.style)
    sheet.y = top + len(rows) * _ROW + BELOW_AXES


def _limits(
    rows: Sequence[Row], null: float | None, log: bool, farthest: float
) -> tuple[float, float]:
    found = (value for row in rows for value in (row.estimate, row.low, row.high))
    values = np.array([value for value in (null, *found) if value is not None], dtype=float)
    if log:
        values = np.log(values.clip(1 / farthest, farthest))
    margin = max(0.06 * np.ptp(values), 0.1 if log else 0.01)
    ends = np.array([values.min() - margin, values.max() + margin])
    least, most = np.exp(ends) if log else ends
    return float(least), float(most)


def _column_edges(table: Sequence[Row]) -> tuple[list[float], list[float]]:
    """The labels' left edges and then the plot's; the plot's right edge and then the numbers'."""
    lefts, rights = [LEFT + 0.06], [RIGHT - 0.06]
    for column in reversed(range(len(table[0].numbers))):
        widest = max(_width(row, row.numbers[column : column + 1]) for row in table)
        rights.insert(0, rights[0] - widest - _GAP)
    columns = range(len(table[0].labels))
    widths = [max(_width(row, row.labels[at : at + 1]) for row in table) for at in columns]
    room, cap = rights[0] - lefts[0] - _NARROWEST_PLOT - len(widths) * _GAP, WIDEST_LABEL
    while cap > 1 and np.minimum(widths, cap).sum() > room:
        cap -= 0.05
    for width in widths:
        lefts.append(lefts[-1] + min(width, cap) + _GAP)
    return lefts, rights


def _width(row: Row, cell: Sequence[str]) -> float:
    return width_of("".join(cell), NORMAL, row.is_heading)


def _write(
    sheet: Sheet,
    row: Row,
    y: float,
    lefts: Sequence[float],
    rights: Sequence[float],
) -> None:
    colour = MUTED if row.is_muted else INK
    for (x, following), text in zip(pairwise(lefts), row.labels, strict=False):
        if text:
            sheet.text(x, y, text, colour=colour, bold=row.is_heading, room=following - x - _GAP)
    for x, text in zip(rights[1:], row.numbers, strict=False):
        if text:
            sheet.text(x, y, text, ha="right", colour=colour, bold=row.is_heading)
