"""Kaplan-Meier curves and the log-rank test, by scikit-survival."""

from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from hpc_assets.errors import NotEstimableError
from hpc_assets.survival.risk_sets import as_groups, as_outcomes


class LogRank(NamedTuple):
    chi2: float
    df: int
    p: float


def kaplan_meier(time: ArrayLike, event: ArrayLike) -> pl.DataFrame:
    """A row for each distinct time, with log-log 95% limits: null where survival is 1 or 0."""
    from sksurv.nonparametric import kaplan_meier_estimator

    times, events = as_outcomes(time, event, np.size(time))
    if len(times) == 0:
        raise NotEstimableError(
            "No patient has an outcome, so there is no survival curve. Add times and events."
        )
    days, day, leaving = np.unique(times, return_inverse=True, return_counts=True)
    deaths = np.bincount(day[events], minlength=len(days))
    _, survival, limits = kaplan_meier_estimator(events, times, conf_type="log-log")
    low, high = np.where((survival > 0) & (survival < 1), limits, np.nan)
    return pl.DataFrame(
        {
            "time_days": days,
            "n_at_risk": len(times) - np.cumsum(leaving) + leaving,
            "n_events": deaths,
            "n_censored": leaving - deaths,
            "survival": survival,
            "low": low,
            "high": high,
        },
        nan_to_null=True,
    )


def log_rank(time: ArrayLike, event: ArrayLike, group: ArrayLike) -> LogRank:
    """As R's `survdiff`: a group that is all censored before the first event does not count."""
    from sksurv.compare import compare_survival
    from sksurv.util import Surv

    times, events = as_outcomes(time, event, np.size(time))
    groups = as_groups(group, len(times))
    if not events.any():
        raise NotEstimableError(
            "No patient has an event, so there is no log-rank test. It needs longer follow-up."
        )
    is_at_risk = times >= times[events].min()
    times, events, groups = times[is_at_risk], events[is_at_risk], groups[is_at_risk]
    df = len(np.unique(groups)) - 1
    if df == 0:
        raise NotEstimableError(
            "The patients at risk of an event are all in one group, and the log-rank test needs "
            "two. Check the grouping, or add patients."
        )
    if events.all() and np.ptp(times) == 0:
        raise NotEstimableError(
            "Every patient at risk has the event at the same time, so the log-rank statistic has "
            "no variance. Check the time column."
        )
    chi2, p = compare_survival(Surv.from_arrays(events, times), groups)
    return LogRank(float(chi2), df, float(p))
