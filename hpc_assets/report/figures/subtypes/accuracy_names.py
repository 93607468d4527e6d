"""What the accuracy figures and their page call things, and in which order."""

import polars as pl

from hpc_assets.report.figures.listing import in_order
from hpc_assets.report.results import Results

GROUPS = {
    "out_of_fold": "Out-of-fold",
    "unseen": "Unseen",
    "adaptation": "Adaptation",
    "calibration": "Calibration",
    "all": "All",
}
GROUP_NOTE = (
    "Out-of-fold patients are scored by the one model that left them out. No model saw the unseen; "
    "training saw the adaptation patients' tiles, without labels; and a forest is fitted on the "
    "calibration patients."
)


def classes_of(results: Results) -> list[str]:
    return results.read("subtype_classes").sort("position")["subtype"].to_list()


def by_group(results: Results, table: pl.DataFrame, *then: str | pl.Expr) -> pl.DataFrame:
    """Sorted by cohort and then by group of patients."""
    group = pl.col("patient_group").cast(pl.Enum(list(GROUPS)))
    return in_order(results, table.sort(group, *then))


def of_main_variants(results: Results, name: str) -> pl.DataFrame:
    """A table's rows for the ensembles that make the calls."""
    return results.read(name).join(results.read("subtype_calls"), ("cohort", "variant"), "semi")
