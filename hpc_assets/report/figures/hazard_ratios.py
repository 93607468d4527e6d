"""The multivariable Cox models, and the tests of interaction with the arm."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING

import polars as pl

from hpc_assets.report.figures.colours import BLUE, INK, MUTED, RED
from hpc_assets.report.figures.forest import WIDEST_LABEL, Row, forest
from hpc_assets.report.figures.labels import explain_marks, marked_name
from hpc_assets.report.figures.listing import (
    ADJUSTMENTS,
    KINDS,
    by_model,
    drawing,
    endpoint_name,
    in_adjustment_order,
    in_order,
    model_name,
    patients_name,
    with_patients_name,
)
from hpc_assets.report.figures.numbers import count, counted, number, p_value, with_interval
from hpc_assets.report.figures.scales import model_dots
from hpc_assets.report.figures.sheet import Heading, Sheet, dot
from hpc_assets.report.results import Drawing, Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TERMS = (
    "covariate",
    "level",
    "reference",
    "n_patients",
    "n_events",
    "hazard_ratio",
    "low",
    "high",
    "p",
)
_DRIFT = ("covariate", "p", "n_patients", "n_events")
_NAMES = {"risk_group": "Risk group", "age": "Age", "sex": "Sex", "stage": "Stage"}
_UNITS = {"age": "per year", "stage": "per stage"}
_TESTS = ("hpc", "hazard_ratio_arm", "hazard_ratio_reference", "ratio", "low", "high", "p", "q")
_MOST_HPCS = 12


def hazard_ratio_drawings(results: Results) -> Iterator[Drawing]:
    of_image = results.read("score_tests").filter(pl.col("model").str.starts_with("hpc"))
    if not of_image.is_empty():
        ordered = with_patients_name(in_order(results, in_adjustment_order(of_image)))
        yield drawing(
            results,
            partial(draw_score_tests, ordered),
            name="score_tests",
            title="The continuous image score, alone and adjusted",
            subtitle=endpoint_name(results),
            caption="The hazard ratio per standard deviation of each HPC model's score, with its "
            "95% interval and the p-value of the likelihood-ratio test. A score that only reflects "
            "the site, or the clinical covariates, falls back to 1 when they are allowed for.",
        )
    for cohort, model, terms in by_model(results, results.corrected("hazard_ratios")):
        kind = terms["kind"][0]
        tests = results.read("proportional_hazards").filter(cohort=cohort, model=model, kind=kind)
        patients = patients_name(cohort, kind)
        ordered = terms.sort(pl.col("covariate") != "risk_group", maintain_order=True)
        yield drawing(
            results,
            partial(draw_hazard_ratios, ordered.select(_TERMS), tests.select(_DRIFT)),
            name=f"hazard_ratios_{patients}_{model}",
            title=f"Adjusted hazard ratios in {patients}: {model_name(model)}",
            subtitle=f"{endpoint_name(results)}, {KINDS[kind]}",
            caption="One Cox model of the risk group and the clinical covariates, on patients "
            "with all of them known, and stratified by arm in an external cohort. Right of 1, "
            "events come sooner. An arrow marks an interval that runs off the axis. PH p tests "
            "proportional hazards: where it is small, the hazard ratio changes with time and is "
            "only an average.",
        )


def draw_score_tests(tests: pl.DataFrame, *, heading: Heading) -> Figure:
    sheet, dots, rows = Sheet(heading), model_dots(tests["model"]), []
    for part in tests.partition_by("cohort"):
        rows.append(Row((part["cohort"][0],), is_heading=True))
        for test in part.with_columns(is_first=pl.col("model").is_first_distinct()).to_dicts():
            name = model_name(test["model"]) if test["is_first"] else ""
            ratio = (test["hazard_ratio"], test["low"], test["high"])
            counts = (count(test["n_patients"]), count(test["n_events"]))
            numbers = (*counts, with_interval(*ratio), p_value(test["p"]))
            labels = (name, ADJUSTMENTS[test["adjustment"]])
            rows.append(Row(labels, numbers, *ratio, dots[test["model"]]))
    header = Row(("Cohort and model", "Allowing for"), ("Patients", "Events", "HR (95% CI)", "p"))
    forest(sheet, header, rows, axis="Hazard ratio per SD (log scale)", null=1, log=True)
    return sheet.finish()


def draw_hazard_ratios(terms: pl.DataFrame, tests: pl.DataFrame, *, heading: Heading) -> Figure:
    sheet, drift = Sheet(heading), dict(tests["covariate", "p"].rows())
    totals = tests["n_patients", "n_events"].row(0)
    rows = [
        row
        for part in terms.partition_by("covariate")
        for row in _covariate_rows(part, totals, p_value(drift.get(part["covariate"][0])))
    ]
    rows.append(Row(("Whole model",), (*map(count, totals), "", "", p_value(drift.get(None)))))
    header = Row(("Covariate", "Level"), ("Patients", "Events", "HR (95% CI)", "p", "PH p"))
    forest(sheet, header, rows, axis="Hazard ratio (log scale)", null=1, log=True)
    return sheet.finish()


def _covariate_rows(terms: pl.DataFrame, totals: tuple[int, ...], drift: str) -> Iterator[Row]:
    covariate, reference = terms["covariate"][0], terms["reference"][0]
    name = _NAMES.get(covariate, covariate)
    style = dot(RED if covariate == "risk_group" else INK, "s")
    if reference is not None:
        others = terms["n_patients", "n_events"].sum().row(0)
        rest = [count(totals[at] - others[at]) for at in (0, 1)]
        numbers = (*rest, "reference", "", drift)
        yield Row((name, reference), numbers, 1, style=dot(MUTED, "s", hollow=True, size=5))
        name = drift = ""
    for _, level, _, patients, events, ratio, low, high, p in terms.rows():
        labels = (name, _UNITS.get(covariate, "per unit") if level is None else level)
        numbers = (
            count(patients),
            count(events),
            with_interval(ratio, low, high),
            p_value(p),
            drift,
        )
        yield Row(labels, numbers, ratio, low, high, style)


def interaction_drawings(results: Results) -> Iterator[Drawing]:
    for cohort, model, tests in by_model(results, results.read("arm_interactions")):
        of_hpcs = tests.drop_nulls("hpc").sort("p", "hpc")
        shown = pl.concat([tests.filter(pl.col("hpc").is_null()), of_hpcs.head(_MOST_HPCS)])
        arms, last = model.removeprefix("hpc:"), shown.row(-1, named=True)
        yield drawing(
            results,
            partial(draw_interactions, shown.select(_TESTS), results.labels, results.marks),
            name=f"arm_interactions_{cohort}_{model}",
            title=f"Interaction with the arm in {cohort}: {arms}",
            subtitle=f"{endpoint_name(results)}, {counted(last['n_patients'], 'patient')}, "
            f"{counted(last['n_events'], 'event')}; reference: {last['reference_arms']}",
            caption="The hazard ratio per standard deviation of each term in these arms, over "
            "that in the reference arms; 1 is no interaction. Below the HPC model's score are the "
            f"{min(len(of_hpcs), _MOST_HPCS)} of {counted(len(of_hpcs), 'HPC')} with the least p. "
            "They were picked for it, so judge them by q, which allows for all the tests.",
        )


def draw_interactions(
    tests: pl.DataFrame, labels: Mapping[int, str], marks: Mapping[int, str], *, heading: Heading
) -> Figure:
    sheet = Sheet(heading)
    rows = [
        Row(
            ("Risk score" if hpc is None else marked_name(hpc, labels, marks, WIDEST_LABEL),),
            (number(arm), number(other), with_interval(ratio, low, high), p_value(p), p_value(q)),
            ratio,
            low,
            high,
            dot(RED if hpc is None else BLUE, "s"),
        )
        for hpc, arm, other, ratio, low, high, p, q in tests.rows()
    ]
    header = Row(("Term",), ("HR, arm", "HR, reference", "Ratio (95% CI)", "p", "q"))
    forest(sheet, header, rows, axis="Ratio of hazard ratios (log scale)", null=1, log=True)
    explain_marks(sheet, marks, tests["hpc"].drop_nulls())
    return sheet.finish()
