"""Confusion matrices, with a row for the samples that have no class in the label table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from hpc_assets.report.figures.colours import MUTED, ink_on
from hpc_assets.report.figures.fonts import LARGE, NORMAL, SMALL, width_of
from hpc_assets.report.figures.listing import by_cohort, drawing
from hpc_assets.report.figures.numbers import count, counted
from hpc_assets.report.figures.sheet import LEFT, RIGHT, Heading, Sheet
from hpc_assets.report.figures.subtypes.accuracy_names import (
    GROUPS,
    by_group,
    classes_of,
    of_main_variants,
)
from hpc_assets.report.results import Drawing, Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_UNCLASSIFIED = "Unclassified"
_ROW, _LONGEST_NAME, _LABEL_AXIS = 0.32, 1.5, 0.25


def confusion_drawings(results: Results) -> Iterator[Drawing]:
    cells = of_main_variants(results, "subtype_confusion")
    forests = results.read("subtype_evaluation").filter("is_in_sample")["cohort"]
    for cohort, rows in by_cohort(results, by_group(results, cells, "label", "call")):
        has_forest = cohort in forests
        note = " All leaves out the labelled calibration patients, on whom the forest was fitted."
        yield drawing(
            results,
            partial(draw_confusion, rows, classes_of(results), has_forest),
            name=f"subtype_confusion_{cohort}",
            title=f"Labels against calls in {cohort}",
            subtitle=f"Slides, called by {rows['variant'][0]}{' and a forest' * has_forest}",
            caption="Each row is a label, and each column the call from the image. The shade is "
            "the share of the row, and the outlined cells are the right calls. Samples that the "
            "label table leaves unclassified are called too, and count in no accuracy."
            + note
            * has_forest,
        )


def draw_confusion(
    cells: pl.DataFrame, classes: Sequence[str], has_forest: bool, *, heading: Heading
) -> Figure:
    sheet, groups = Sheet(heading), cells.partition_by("patient_group")
    labels = [*classes, *[None] * cells["label"].has_nulls()]
    names = min(max(width_of(label or _UNCLASSIFIED) for label in labels), _LONGEST_NAME)
    margin = _LABEL_AXIS + names + 0.1
    cell = min(0.75 if len(classes) < 4 else 0.52, (RIGHT - LEFT - margin) / len(classes))
    columns = max(int((RIGHT - LEFT + 0.1) / max(margin + cell * len(classes) + 0.1, 3.4)), 1)
    for first in range(0, len(groups), columns):
        top = sheet.y
        for column, part in enumerate(groups[first : first + columns]):
            left, group = LEFT + column * (RIGHT - LEFT) / columns, part["patient_group"][0]
            title = GROUPS[group] + " (in-sample)" * (has_forest and group == "calibration")
            title = f"{title}: {counted(int(part['n_slides'].sum()), 'slide')}"
            sheet.text(left, top + 0.15, title, size=LARGE, bold=True, room=3.35)
            sheet.y = top + 0.35
            sheet.text(left + 0.06, sheet.y + len(labels) * _ROW / 2, "Label", upright=True)
            _matrix(sheet, part, labels, classes, left + margin, cell)
            _name_columns(sheet, classes, left + margin, cell)
    return sheet.finish()


def _matrix(
    sheet: Sheet,
    cells: pl.DataFrame,
    labels: Sequence[str | None],
    classes: Sequence[str],
    left: float,
    width: float,
) -> None:
    from matplotlib import colormaps
    from matplotlib.colors import to_hex

    found = {(label, call): n for label, call, n in cells["label", "call", "n_slides"].rows()}
    for label in labels:
        sheet.y += 0.06 * (label is None)
        counts, y = np.array([found.get((label, call), 0) for call in classes]), sheet.y + _ROW / 2
        sheet.text(left - 0.08, y, label or _UNCLASSIFIED, ha="right", room=_LONGEST_NAME)
        for at, (call, n) in enumerate(zip(classes, counts.tolist(), strict=True)):
            shades = colormaps["Greys" if label is None else "Blues"]
            x, fill = left + at * width, to_hex(shades(0.04 + 0.85 * n / max(counts.sum(), 1)))
            edge = MUTED if call == label else "none"
            sheet.box(x + 0.015, sheet.y + 0.015, width - 0.03, _ROW - 0.03, fill, edge)
            if n:
                size = NORMAL if width > 0.45 else SMALL
                sheet.text(x + width / 2, y, count(n), size=size, ha="center", colour=ink_on(fill))
        sheet.y += _ROW


def _name_columns(sheet: Sheet, classes: Sequence[str], left: float, width: float) -> None:
    longest = min(max(map(width_of, classes)), _LONGEST_NAME)
    is_upright = longest > width - 0.04
    for at, name in enumerate(classes):
        x, drop = (
            left + (at + 0.5) * width,
            min(width_of(name), longest) / 2 if is_upright else 0.06,
        )
        sheet.text(x, sheet.y + 0.06 + drop, name, ha="center", room=longest, upright=is_upright)
    sheet.y += (longest if is_upright else 0.12) + 0.22
    sheet.text(left + len(classes) * width / 2, sheet.y, "Call from the image", ha="center")
    sheet.y += 0.2
