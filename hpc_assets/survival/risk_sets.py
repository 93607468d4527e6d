"""An order of patients in which every risk set is a prefix, so that sums over it are cumulative."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True)
class RiskSets:
    order: NDArray[np.intp]
    """Patients by falling time; at one time, the censored come before the deaths."""
    deaths: NDArray[np.intp]
    """The positions of the deaths in that order."""
    outliving: NDArray[np.intp]
    """For each death, how many patients are known to have lived longer."""
    at_risk: NDArray[np.intp]
    """For each death, those patients and all who died at that time."""


def as_outcomes(
    time: ArrayLike, event: ArrayLike, patients: int
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    times, events = np.asarray(time, dtype=np.float64), np.asarray(event, dtype=np.float64)
    if times.shape != (patients,) or events.shape != (patients,):
        raise ValueError(f"Expected one time and one event for each of {patients} patients.")
    if not (np.isfinite(times) & (times >= 0) & np.isin(events, (0, 1))).all():
        raise ValueError("Every patient needs a time of 0 or more and an event of true or false.")
    return times, events.astype(np.bool_)


def as_scores(score: ArrayLike) -> NDArray[np.float64]:
    scores = np.asarray(score, dtype=np.float64)
    if scores.ndim != 1 or not np.isfinite(scores).all():
        raise ValueError("Every patient needs one finite score.")
    return scores


def as_groups(label: ArrayLike, patients: int) -> NDArray[np.intp]:
    """Numbers the labels from 0, in their sort order."""
    labels = np.asarray(label)
    if labels.shape != (patients,) or any(each is None or each != each for each in labels.tolist()):
        raise ValueError(f"Expected one group label for each of {patients} patients.")
    return np.unique(labels, return_inverse=True)[1]


def as_strata(strata: ArrayLike | None, patients: int) -> NDArray[np.intp]:
    """Numbers the strata from 0. Without any, all patients are in one."""
    return np.zeros(patients, np.intp) if strata is None else as_groups(strata, patients)


def members_of(strata: NDArray[np.intp]) -> list[NDArray[np.intp]]:
    """The positions of each stratum's patients."""
    return [np.flatnonzero(strata == each) for each in np.unique(strata)]


def risk_sets(time: NDArray[np.float64], event: NDArray[np.bool_]) -> RiskSets:
    order = np.lexsort((event, -time))
    deaths = np.flatnonzero(event[order])
    rising = -time[order][deaths]
    first_tied = deaths[np.searchsorted(rising, rising, side="left")]
    last_tied = deaths[np.searchsorted(rising, rising, side="right") - 1]
    return RiskSets(order, deaths, outliving=first_tied, at_risk=last_tied + 1)
