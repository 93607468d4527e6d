"""How well two sections of the same patients agree."""

from typing import NamedTuple

import numpy as np
import polars as pl

from hpc_assets.subtypes.accuracy import Codes, Floats
from hpc_assets.subtypes.evaluated import IS_EVALUATED, IS_IN_SAMPLE
from hpc_assets.survival.bootstrap import percentile_interval, resamples

_LEAST_FOR_CORRELATION = 3
"""Two points always lie on a line."""
_LEAST_FOR_INTERVAL = 10


class Agreement(NamedTuple):
    equal_share: float
    kappa: float | None
    """None when every call is of one class, so that chance agrees too."""
    low: float | None
    high: float | None


def section_pairs(calls: pl.DataFrame, scores: pl.DataFrame) -> pl.DataFrame:
    """For each patient with two sections, and each class: the call and score of both."""
    key = ("cohort", "patient_id", "subtype")
    # A forest was taught to give both sections of a calibration patient one call.
    slides = calls.filter(IS_EVALUATED, ~IS_IN_SAMPLE).join(scores, on=("cohort", "slide_id"))
    second = slides.filter(section=2).select(*key, second_call="call", second_score="score")
    return slides.filter(section=1).select(*key, "call", "score").join(second, on=key).sort(key)


def call_agreement(first: Codes, second: Codes, seed: int, draws: int) -> Agreement:
    """Cohen's kappa has a 95% interval over resampled patients."""
    classes, is_equal = int(max(first.max(), second.max())) + 1, first == second

    def kappa(copies: Codes) -> float | None:
        total = len(first)
        chance = np.bincount(first, copies, classes) @ np.bincount(second, copies, classes)
        beyond_chance = total * copies[is_equal].sum() - chance
        return float(beyond_chance / (total**2 - chance)) if chance < total**2 else None

    interval = None
    if len(first) >= _LEAST_FOR_INTERVAL:
        interval = percentile_interval(map(kappa, resamples(len(first), seed, draws)))
    whole = kappa(np.ones(len(first), np.intp))
    return Agreement(float(is_equal.mean()), whole, *(interval or (None, None)))


def score_correlation(first: Floats, second: Floats) -> float | None:
    """Pearson's; None with too few patients, or when either side is the same for all."""
    if len(first) < _LEAST_FOR_CORRELATION or not np.ptp(first) or not np.ptp(second):
        return None
    return float(np.corrcoef(first, second)[0, 1])
