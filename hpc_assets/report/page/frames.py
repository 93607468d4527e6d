"""Frames as the rows that templates loop over."""

from collections import defaultdict
from typing import Any

import polars as pl

from hpc_assets.report.results import Results
from hpc_assets.study.model import Study

Row = dict[str, Any]


def cohort_names(study: Study) -> list[str]:
    """The discovery cohort first, and the others in order of name."""
    return sorted(study.cohorts, key=lambda name: (name != study.discovery, name))


def by_cohort(study: Study, frame: pl.DataFrame, *then: str | pl.Expr) -> pl.DataFrame:
    return frame.sort(pl.col("cohort") != study.discovery, "cohort", *then, maintain_order=True)


def rows_by(frame: pl.DataFrame, column: str) -> defaultdict[Any, list[Row]]:
    groups = defaultdict(list)
    for row in frame.iter_rows(named=True):
        groups[row[column]].append(row)
    return groups


def first_row(frame: pl.DataFrame) -> Row | None:
    return frame.row(0, named=True) if frame.height else None


def reported_hpcs(results: Results) -> pl.DataFrame:
    """The atlas at the chosen resolution, with each HPC's `share` of the sample."""
    chosen = results.read("chosen_model")
    hpcs = results.read("atlas").join(chosen, on="resolution", how="semi").sort("hpc")
    return hpcs.with_columns(share=pl.col("n_tiles") / pl.sum("n_tiles"))
