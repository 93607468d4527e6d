"""What every list of drawings needs: headings, names of models, and their order."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING

import polars as pl

from hpc_assets.report.figures.fonts import NORMAL, shortened
from hpc_assets.report.figures.sheet import Heading
from hpc_assets.report.results import Drawing, Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure

KINDS = {
    "nested": "nested cross-validation",
    "external": "external validation",
    "later": "later patients",
    "selection": "selection score (optimistic)",
}
ADJUSTMENTS = {
    "none": "nothing",
    "site": "site",
    "clinical": "covariates",
    "clinical and site": "covariates and site",
}
"""What each row of `score_tests` allows for, in reading order."""
_MODELS = {
    "hpc": "HPC model",
    "clinical": "Clinical baseline",
    "site": "Site baseline",
    "combined": "Combined model",
}
_ENDPOINTS = {
    "os": "Overall survival",
    "dss": "Disease-specific survival",
    "dfs": "Disease-free survival",
    "dfi": "Disease-free interval",
    "pfs": "Progression-free survival",
    "pfi": "Progression-free interval",
    "rfs": "Recurrence-free survival",
}


def drawing(
    results: Results,
    draw: partial[Figure],
    *,
    name: str,
    title: str,
    subtitle: str = "",
    caption: str,
) -> Drawing:
    """Gives `draw` its keyword `heading`."""
    heading = Heading(title, subtitle, results.study.synthetic)
    # Names hold users' cohorts and arms, which may hold anything.
    stem = re.sub(r"[\W_]+", "_", name.lower())[:60]
    return Drawing(stem, title, caption, partial(draw, heading=heading))


def hpc_name(
    hpc: int, labels: Mapping[int, str], room: float, size: float = NORMAL, bold: bool = False
) -> str:
    """With as much of its label as fits in `room` inches."""
    name = f"HPC {hpc}: {labels[hpc]}" if hpc in labels else f"HPC {hpc}"
    return shortened(name, room, size, bold, at_end=True)


def model_name(model: str) -> str:
    return _MODELS.get(model) or f"HPC model of arm {model.removeprefix('hpc:')}"


def patients_name(cohort: str, kind: str) -> str:
    """The discovery cohort has two sets of evaluated patients, and the later ones are marked."""
    return f"{cohort}, {KINDS[kind]}" if kind == "later" else cohort


def with_patients_name(table: pl.DataFrame) -> pl.DataFrame:
    """Puts `patients_name` in the column `cohort`, for a figure with a part for each."""
    names = [patients_name(cohort, kind) for cohort, kind in table["cohort", "kind"].rows()]
    return table.with_columns(cohort=pl.Series(names, dtype=pl.String))


def endpoint_name(results: Results, endpoint: str = "") -> str:
    endpoint = endpoint or results.study.survival.endpoint
    return _ENDPOINTS.get(endpoint, f"Endpoint '{endpoint}'")


def in_order(results: Results, table: pl.DataFrame, *then: str) -> pl.DataFrame:
    """The discovery cohort first, and its later patients after its training patients.

    Within those, the HPC models come first, then `combined`, and the baselines last.
    """
    order = [pl.col("cohort") != results.study.discovery, pl.col("cohort")]
    if "kind" in table.columns:
        order.append(pl.col("kind") == "later")
    if "model" in table.columns:
        model = pl.col("model")
        order += [~model.str.starts_with("hpc"), model != "combined", model]
    return table.sort(*order, *then, maintain_order=True)


def in_adjustment_order(tests: pl.DataFrame) -> pl.DataFrame:
    places = {name: at for at, name in enumerate(ADJUSTMENTS)}
    return tests.sort(pl.col("adjustment").replace_strict(places), maintain_order=True)


def by_cohort(results: Results, table: pl.DataFrame) -> Iterator[tuple[str, pl.DataFrame]]:
    for rows in in_order(results, table).partition_by("cohort"):
        yield rows["cohort"][0], rows


def by_model(results: Results, table: pl.DataFrame) -> Iterator[tuple[str, str, pl.DataFrame]]:
    """Cohort, model and rows, apart for each `kind` if the table has that column.

    The baselines come last, since the UI shows only the first few.
    """
    key = [name for name in ("cohort", "model", "kind") if name in table.columns]
    parts = in_order(results, table).partition_by(key)
    for rows in sorted(parts, key=lambda rows: not rows["model"][0].startswith("hpc")):
        yield rows["cohort"][0], rows["model"][0], rows
