"""Macro AUCs and balanced accuracies, and DeLong's tests between the ensembles."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import polars as pl

from hpc_assets.report.figures.colours import BLUE, GREY
from hpc_assets.report.figures.forest import Row, forest
from hpc_assets.report.figures.listing import drawing
from hpc_assets.report.figures.numbers import count, number, p_value, with_interval
from hpc_assets.report.figures.sheet import Heading, Sheet, dot
from hpc_assets.report.figures.subtypes.accuracy_names import GROUP_NOTE, GROUPS, by_group
from hpc_assets.report.results import Drawing, Results
from hpc_assets.subtypes.accuracy import LEAST_PATIENTS

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def auc_drawings(results: Results) -> Iterator[Drawing]:
    table = by_group(results, results.read("subtype_evaluation"), ~pl.col("is_main"), "variant")
    if table["macro_auc"].count():
        yield drawing(
            results,
            partial(draw_aucs, table),
            name="subtype_auc",
            title="How well the slides give the subtype",
            subtitle="Slides with a label, by cohort and group of patients",
            caption="The macro AUC is the mean one-vs-rest AUC of the classes that have patients "
            "in the group; 0.5 is chance. The balanced accuracy is the mean share of each class's "
            "slides that are called right, and its chance is one over the number of classes. "
            "Out-of-fold slides are compared within their fold. The 95% intervals resample "
            "patients, and are widened out of fold. They need "
            f"{LEAST_PATIENTS} in every class, and are rather narrow below ten. {GROUP_NOTE} Blue "
            "marks the ensemble that makes the cohort's calls. A forest's accuracy in All leaves "
            "out its calibration patients.",
        )


def draw_aucs(table: pl.DataFrame, *, heading: Heading) -> Figure:
    sheet, rows = Sheet(heading), []
    for part in table.partition_by("cohort"):
        rows.append(Row((part["cohort"][0],), is_heading=True))
        for r in part.iter_rows(named=True):
            auc = (r["macro_auc"], r["auc_low"], r["auc_high"])
            accuracy = with_interval(r["average_accuracy"], r["accuracy_low"], r["accuracy_high"])
            if r["is_in_sample"]:
                accuracy = f"{number(r['average_accuracy'])}, in-sample"
            numbers = (count(r["n_patients"]), count(r["n_classes"]), with_interval(*auc), accuracy)
            labels = (GROUPS[r["patient_group"]] if r["is_main"] else "", r["variant"])
            style = dot(BLUE) if r["is_main"] else dot(GREY, "D", size=5)
            rows.append(Row(labels, numbers, *auc, style, is_muted=not r["is_main"]))
    header = Row(("Group", "Ensemble"), ("Patients", "Classes", "Macro AUC", "Balanced acc."))
    forest(sheet, header, rows, axis="Macro AUC", null=0.5)
    return sheet.finish()


def comparison_drawings(results: Results) -> Iterator[Drawing]:
    macros = results.read("subtype_comparisons").filter(pl.col("subtype").is_null())
    if macros.height:
        yield drawing(
            results,
            partial(draw_comparisons, by_group(results, macros, "other_variant")),
            name="subtype_comparisons",
            title="Each cohort's ensemble against the others",
            subtitle="DeLong's test of the macro AUC, on the slides that both scored",
            caption="The macro AUC of the ensemble that makes the calls, less the other's, with a "
            "95% interval. A patient's slides count as one cluster. The test is of these two "
            "trained ensembles: it does not cover what another seed would give. The balanced "
            "accuracies are of the two ensembles' majority calls.",
        )


def draw_comparisons(macros: pl.DataFrame, *, heading: Heading) -> Figure:
    sheet, rows = Sheet(heading), []
    for part in macros.partition_by("cohort"):
        rows.append(Row((part["cohort"][0],), is_heading=True))
        for r in part.iter_rows(named=True):
            difference = (r["difference"], r["low"], r["high"])
            accuracies = f"{number(r['balanced_accuracy'])}, {number(r['other_balanced_accuracy'])}"
            numbers = (
                count(r["n_patients"]),
                with_interval(*difference),
                p_value(r["p"]),
                accuracies,
            )
            labels = (GROUPS[r["patient_group"]], f"{r['variant']} less {r['other_variant']}")
            rows.append(Row(labels, numbers, *difference, dot(BLUE)))
    header = Row(("Group", "Ensembles"), ("Patients", "Difference (95% CI)", "p", "Balanced acc."))
    forest(sheet, header, rows, axis="Difference in macro AUC", null=0)
    return sheet.finish()
