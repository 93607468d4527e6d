"""Each class's ROC curve, with a panel for each group of patients."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from hpc_assets.report.figures.colours import MUTED, subtype_colours
from hpc_assets.report.figures.fonts import SMALL, width_of
from hpc_assets.report.figures.listing import by_cohort, drawing
from hpc_assets.report.figures.numbers import number, with_interval
from hpc_assets.report.figures.sheet import LEFT, RIGHT, Heading, Sheet, dashed
from hpc_assets.report.figures.subtypes.accuracy_names import (
    GROUPS,
    by_group,
    classes_of,
    of_main_variants,
)
from hpc_assets.report.results import Drawing, Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LINE, _ENTRY = 0.16, 0.37


def roc_drawings(results: Results) -> Iterator[Drawing]:
    areas = of_main_variants(results, "subtype_class_evaluation").drop_nulls("auc")
    curves = of_main_variants(results, "subtype_roc").sort(pl.all())
    for cohort, rows in by_cohort(results, by_group(results, areas, "subtype")):
        yield drawing(
            results,
            partial(draw_roc, rows, curves.filter(cohort=cohort), classes_of(results)),
            name=f"subtype_roc_{cohort}",
            title=f"ROC curves in {cohort}",
            subtitle=f"Each class against the rest, by {rows['variant'][0]}",
            caption="A slide's score for a class is the share of its tiles in that class. Below "
            "each panel are the AUCs with 95% intervals, the balanced accuracy of the calls for "
            "the class against the rest, and its recall. The numbers after the names are "
            "patients, and a class without any in a group has no curve there. An out-of-fold curve "
            "pools the folds, but its AUC compares slides within them, so the area may differ. "
            "A forest's calls of the calibration patients are in-sample, and so optimistic.",
        )


def draw_roc(
    areas: pl.DataFrame, curves: pl.DataFrame, classes: Sequence[str], *, heading: Heading
) -> Figure:
    sheet, colours = Sheet(heading), subtype_colours(classes)
    groups = areas.partition_by("patient_group")
    titles = [
        f"{GROUPS[part['patient_group'][0]]} ({part['n_patients'].sum():,})" for part in groups
    ]
    columns = max(len(groups), 3)
    panels = sheet.panels(titles, (RIGHT - LEFT) / columns - 0.9, columns)
    for axes, part in zip(panels, groups, strict=True):
        axes.plot([0, 1], [0, 1], **dashed())
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
        axes.set(xlabel="False positive rate", ylabel="True positive rate")
        left, _, width, _ = sheet.box_of(axes)
        ordered = part.sort(pl.col("subtype").cast(pl.Enum(classes)))
        for at, r in enumerate(ordered.iter_rows(named=True)):
            name, y = r["subtype"], sheet.y + 0.08 + at * _ENTRY
            curve = curves.filter(patient_group=r["patient_group"], subtype=name)
            rates = curve.sort("threshold", descending=True).select("^.*_rate$").to_numpy()
            axes.plot(*np.vstack([(0, 0), rates]).T, color=colours[name])
            area = with_interval(r["auc"], r["auc_low"], r["auc_high"])
            room = width + 0.38 - width_of(area, SMALL)
            sheet.box(left - 0.6, y - 0.05, 0.1, 0.1, colours[name])
            sheet.text(left - 0.45, y, f"{name} ({r['n_patients']:,})", size=SMALL, room=room)
            sheet.text(left + width, y, area, size=SMALL, ha="right")
            calls = (
                f"Balanced acc. {number(r['balanced_accuracy'])}, recall {number(r['accuracy'])}"
            )
            sheet.text(left + width, y + _LINE, calls, size=SMALL, ha="right", colour=MUTED)
    sheet.y += max(map(len, groups)) * _ENTRY
    return sheet.finish()
