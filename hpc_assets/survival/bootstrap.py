"""The patient bootstrap. A draw is a count of copies, so that sorting is done once for all."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray


def resamples(patients: int, seed: int, draws: int) -> Iterator[NDArray[np.intp]]:
    """For each draw, how many times each patient appears."""
    random = np.random.default_rng(seed)
    for _ in range(draws):
        yield np.bincount(random.integers(patients, size=patients), minlength=patients)


def percentile_interval(values: Iterable[float | None]) -> tuple[float, float] | None:
    """The middle 95% of the draws that have a value."""
    known = [value for value in values if value is not None]
    if not known:
        return None
    low, high = np.percentile(known, [2.5, 97.5])
    return float(low), float(high)
