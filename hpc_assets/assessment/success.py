"""Results of the odd-one-out test, from a row for each answered question."""

import polars as pl

from hpc_assets.assessment.questions import CHANCE

SITTING = ("clustering", "cohort", "assessor")

_LEVEL = 0.95
_FEWEST_HPCS = 3


def success_rates(guesses: pl.DataFrame) -> pl.DataFrame:
    """By HPC, and with a null HPC for all of them. The interval is Clopper and Pearson's."""
    from scipy.special import betaincinv

    both = pl.concat([guesses, guesses.with_columns(hpc=pl.lit(None, guesses["hpc"].dtype))])
    rates = both.group_by(*SITTING, "hpc").agg(
        n_questions=pl.len(),
        n_blind=pl.sum("is_blind"),
        n_right=pl.sum("is_right"),
        success_rate=pl.mean("is_right"),
        median_seconds=pl.median("seconds"),
    )
    right, asked = (rates[name].to_numpy().astype(float) for name in ("n_right", "n_questions"))
    tail = (1 - _LEVEL) / 2
    return rates.with_columns(
        low=pl.Series(betaincinv(right, asked - right + 1, tail)).fill_nan(0),
        high=pl.Series(betaincinv(right + 1, asked - right, 1 - tail)).fill_nan(1),
    ).with_columns(is_above_chance=pl.col("low") > CHANCE)


def confusions(guesses: pl.DataFrame) -> pl.DataFrame:
    """By pair of HPCs, whichever was the odd one, over all assessors."""
    pair = ("hpc", "odd_hpc")
    return guesses.group_by(
        "clustering", "cohort", hpc=pl.min_horizontal(pair), other_hpc=pl.max_horizontal(pair)
    ).agg(n_questions=pl.len(), n_wrong=(~pl.col("is_right")).sum())


def cohort_agreement(rates: pl.DataFrame) -> pl.DataFrame:
    """Whether one assessor finds the same HPCs easy in two cohorts."""
    by_hpc = rates.drop_nulls("hpc")
    pairs = by_hpc.join(by_hpc, on=("clustering", "assessor", "hpc"), suffix="_other")
    rho = pl.corr("success_rate", "success_rate_other", method="spearman").fill_nan(None)
    return (
        pairs.filter(pl.col("cohort") < pl.col("cohort_other"))
        .sort("hpc")
        .group_by(*SITTING, other_cohort="cohort_other")
        .agg(
            n_hpcs=pl.len(),
            rho=pl.when(pl.len() >= _FEWEST_HPCS).then(rho),
            mean_difference=(pl.col("success_rate") - pl.col("success_rate_other")).abs().mean(),
            same_verdict=(pl.col("is_above_chance") == pl.col("is_above_chance_other")).mean(),
        )
    )
