"""Folds as the study asks for them: of single patients, or of whole sites."""

from collections.abc import Mapping

import polars as pl

from hpc_assets.errors import NotEstimableError
from hpc_assets.study.folds import Folds
from hpc_assets.survival.folds import assign_folds
from hpc_assets.survival.site_folds import assign_site_folds


def deal_folds(
    patients: pl.DataFrame, settings: Folds, seed: int, kept: Mapping[str, str]
) -> dict[str, str]:
    if settings.by == "patient":
        return assign_folds(patients, settings.count, seed, kept)
    if unplaced := patients.filter(pl.col("site").is_null())["patient_id"].sort().to_list():
        raise NotEstimableError(
            f"folds.by is site, but {len(unplaced):,} patients have none, such as {unplaced[0]}. "
            "Give each a `site` in the manifest or the clinical table."
        )
    if (sites := patients["site"].n_unique()) < settings.count:
        raise NotEstimableError(
            f"folds.by is site, but {sites} sites cannot fill {settings.count} folds. "
            "Lower folds.count, or hold out single patients."
        )
    return assign_site_folds(patients, settings.count, seed, kept)


def require_whole_sites(patients: pl.DataFrame, given: Mapping[str, str]) -> None:
    """Folds that are given for some of the patients must hold out whole sites."""
    fold = pl.col("patient_id").replace_strict(given, default=None, return_dtype=pl.String)
    by_site = patients.drop_nulls("site").group_by("site").agg(n=fold.drop_nulls().n_unique())
    if split := by_site.filter(pl.col("n") > 1)["site"].sort().to_list():
        raise NotEstimableError(
            f"folds.by is site, but folds.file puts the patients of {len(split):,} sites in more "
            f"than one fold, such as those of '{split[0]}'. Remove folds.by, or correct the file."
        )


def inner_folds(patients: pl.DataFrame, settings: Folds, seed: int) -> pl.Series:
    """Fresh folds for an outer fold's training patients, who may have fewer sites than folds."""
    if settings.by == "site":
        sites = patients["site"].n_unique()
        settings = Folds(count=min(settings.count, sites), by="site") if sites > 1 else Folds()
    return patients["patient_id"].replace_strict(deal_folds(patients, settings, seed, {}))
