"""Choosing the ridge penalty, and confirming the resolution, by scores in held-out patients."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from hpc_assets.survival.efron import EfronLoss, Floats
from hpc_assets.survival.evaluation import harrell_c_of_each
from hpc_assets.survival.ridge_path import ridge_path

_TIED_WITHIN = 1e-12
"""Equal means can differ in their last digits when the folds contribute differently."""
_CLEAR_LEAD = 0.05


class Search(NamedTuple):
    """The penalties to try, and the held-out score that chooses among them."""

    alphas: Floats
    by: Literal["likelihood", "c_index"] = "likelihood"


def score_held_out(
    patients: pl.DataFrame, x: Floats, fold: str, alphas: Floats, fixed: Sequence[float] = ()
) -> pl.DataFrame:
    """For each `alpha`, the `c_index` and `log_likelihood` in one `fold` of a fit to the others.

    Both are null if the fit did not converge, or if no two held-out patients can be compared.
    `fixed` has the penalties of the first covariates, which `alphas` then leave alone.
    """
    test = (patients["fold"] == fold).to_numpy()
    time, event = patients["time_days"].to_numpy().astype(np.float64), patients["event"].to_numpy()
    models = ridge_path(x[~test], time[~test], event[~test], alphas, fixed)
    # The models share their training patients, and so their scaling.
    scaled = (x[test] - models[0].mean) / models[0].sd
    log_hazards = np.einsum("ij,kj->ik", scaled, np.array([model.beta for model in models]))
    c_index = harrell_c_of_each(time[test], event[test], log_hazards)
    is_scored = np.isfinite(c_index) & [model.converged for model in models]
    likelihood = np.full(len(alphas), np.nan)
    if is_scored.any():
        loss = EfronLoss(scaled, time[test], event[test])
        with np.errstate(all="ignore"):
            likelihood[:] = [-loss.value(model.beta, 0) for model in models]
    scores = {
        "c_index": np.where(is_scored, c_index, np.nan),
        "log_likelihood": np.where(is_scored & np.isfinite(likelihood), likelihood, np.nan),
    }
    return pl.DataFrame({"alpha": alphas, "fold": fold, **scores}, nan_to_null=True)


def ranked_alphas(scores: pl.DataFrame, by: str) -> pl.DataFrame:
    """Each eligible `alpha` with its mean `c_index`, best first, from `score_held_out`'s rows.

    An alpha needs a score in every fold that scored any, or failing on a hard fold would raise its
    mean. Ties go to the alpha nearest 1: C is flat at both ends of the grid, where the hazards
    would be shrunk to nothing or not shrunk at all.
    """
    score = pl.col("log_likelihood" if by == "likelihood" else "c_index")
    scored = scores.filter(score.is_not_nan()).sort("fold")
    lead = pl.col("score").max() - pl.col("score")
    return (
        scored.group_by("alpha")
        .agg(pl.mean("c_index"), score=score.mean(), folds=pl.col("fold").n_unique())
        .filter(pl.col("folds") == scored["fold"].n_unique())
        .sort(lead.clip(_TIED_WITHIN), pl.col("alpha").log().abs(), "alpha")
        .select("alpha", "c_index")
    )


def clearly_better_resolution(
    scores: pl.DataFrame, chosen: float, by: str
) -> tuple[float, float] | None:
    """The resolution that beats the `chosen` one most in C, with its lead, if any does so clearly.

    Each has its best penalty. A clear lead is at least 0.05, and twice its standard error over
    the folds.
    """
    best = pl.concat(
        part.join(ranked_alphas(part, by).head(1), on="alpha", how="semi")
        for part in scores.partition_by("resolution")
    ).drop_nulls("c_index")
    lead = pl.col("c_index") - pl.col("c_index_right")
    rivals = (
        best.join(best.filter(resolution=chosen), on="fold")
        .group_by("resolution")
        .agg(lead=lead.mean(), error=lead.std() / pl.len().sqrt())
        .filter(pl.col("lead") >= _CLEAR_LEAD, pl.col("lead") >= 2 * pl.col("error"))
        .sort(-pl.col("lead"), "resolution")
    )
    return (rivals["resolution"][0], rivals["lead"][0]) if rivals.height else None
