"""Grambsch and Therneau's test of proportional hazards, as `cox.zph` has it in R's survival 3.

It is the score test for adding covariate x g(time) to the fitted model. g is 1 minus the
Kaplan-Meier curve just before that time, so that a few late events cannot dominate.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import ArrayLike, NDArray

from hpc_assets.survival.curves import kaplan_meier
from hpc_assets.survival.efron import Floats
from hpc_assets.survival.inference import StratifiedLoss, chi2_p

_SCHEMA = pl.Schema(
    {"covariate": pl.String(), "chi2": pl.Float64(), "df": pl.Int64(), "p": pl.Float64()}
)
_LEAST_SHARE = 1e-10
"""Of a covariate's information. If its trend in time has less, that is rounding."""


def proportional_hazards(
    x: Floats,
    time: Floats,
    event: NDArray[np.bool_],
    beta: Floats,
    covariates: Sequence[str],
    strata: ArrayLike | None = None,
) -> pl.DataFrame:
    """A row for each covariate, then the global test. `covariates` names each column's own.

    `chi2` and `p` are null where the event times are too few to show a trend.
    """
    loss = StratifiedLoss(x, time, event, strata)
    g = _transformed(time, event, loss.death_times)
    _, information = loss.derivatives(beta, 0)
    score, cross = loss.derivatives(beta, 0, g)
    _, trend = loss.derivatives(beta, 0, g**2)
    # The score varies less because the constant effects were fitted to the same patients.
    variance = trend - cross @ np.linalg.solve(information, cross)
    rows = []
    for name in [*dict.fromkeys(covariates), None]:
        at = np.flatnonzero([name in (each, None) for each in covariates])
        block = np.ix_(at, at)
        chi2 = _score_statistic(score[at], variance[block], information[block])
        rows.append((name, chi2, len(at), None if chi2 is None else chi2_p(chi2, len(at))))
    return pl.DataFrame(rows, _SCHEMA, orient="row")


def _transformed(time: Floats, event: NDArray[np.bool_], death_times: Floats) -> Floats:
    curve = kaplan_meier(time, event)
    before = curve["survival"].shift(1, fill_value=1).to_numpy()
    g: Floats = 1 - before[np.searchsorted(curve["time_days"].to_numpy(), death_times)]
    g -= g.mean()
    return g


def _score_statistic(score: Floats, variance: Floats, information: Floats) -> float | None:
    if np.linalg.eigvalsh(variance)[0] <= _LEAST_SHARE * np.trace(information):
        return None
    return float(score @ np.linalg.solve(variance, score))
