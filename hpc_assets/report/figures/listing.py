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
    "selection": "selection score (optimistic)",
}
_MODELS = {"hpc": "HPC model", "clinical": "Clinical baseline", "site": "Site baseline"}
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


def endpoint_name(results: Results, endpoint: str = "") -> str:
    endpoint = endpoint or results.study.survival.endpoint
    return _ENDPOINTS.get(endpoint, f"Endpoint '{endpoint}'")


def in_order(results: Results, table: pl.DataFrame, *then: str) -> pl.DataFrame:
    """The discovery cohort first, and in each cohort the HPC models before the baselines."""
    order = [pl.col("cohort") != results.study.discovery, pl.col("cohort")]
    if "model" in table.columns:
        order += [~pl.col("model").str.starts_with("hpc"), pl.col("model")]
    return table.sort(*order, *then, maintain_order=True)


def by_cohort(results: Results, table: pl.DataFrame) -> Iterator[tuple[str, pl.DataFrame]]:
    for rows in in_order(results, table).partition_by("cohort"):
        yield rows["cohort"][0], rows


def by_model(results: Results, table: pl.DataFrame) -> Iterator[tuple[str, str, pl.DataFrame]]:
    """Cohort, model and rows. The baselines come last, since the UI shows only the first few."""
    parts = in_order(results, table).partition_by("cohort", "model")
    for rows in sorted(parts, key=lambda rows: not rows["model"][0].startswith("hpc")):
        yield rows["cohort"][0], rows["model"][0], rows
