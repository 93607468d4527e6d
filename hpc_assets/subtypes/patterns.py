"""Whether a subtype is called on the same kinds of tissue in every cohort.

The HPCs were found without labels, so they can describe that tissue. A patient's profile of a class
is the share of each HPC under their tiles of that class, and a cohort's pattern of the class is the
mean of its patients' profiles. A profile matches when the reference cohort's pattern of its own
class is nearer to it, by Hellinger's distance, than that of any other class.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from hpc_assets.subtypes.accuracy import Codes, Floats, class_recalls
from hpc_assets.subtypes.agreement import score_correlation
from hpc_assets.subtypes.evaluated import class_codes, patient_codes

LEAST_TILES = 3
"""Of a class in a patient, in HPC tiles. Less tissue than this has no profile."""
_LEAST_IN_PATTERN = 2
"""A reference patient is left out of the pattern that they are matched with."""


class PatternMatch(NamedTuple):
    cohort: str
    reference: str
    subtype: str | None
    """None for the mean over the classes."""
    n_patients: int
    matched_share: float
    low: float | None
    high: float | None
    chance: float | None = None
    nearest_subtype: str | None = None
    correlation: float | None = None


class _Profiles(NamedTuple):
    shares: Floats
    """A row for each patient and class, and a column for each HPC."""
    labels: Codes
    patients: Codes

    def patterns(self, classes: Codes) -> Floats:
        return np.array([self.shares[self.labels == k].mean(axis=0) for k in classes])


def match_patterns(
    amounts: pl.DataFrame, discovery: str, seed: int, draws: int
) -> Iterator[PatternMatch]:
    """From rows of `cohort`, `patient_id`, `subtype`, `hpc` and `amount`.

    The reference is the discovery cohort or, in a study without one, the largest. Its own rows show
    what to expect of a cohort that is alike. There are none unless two cohorts can be compared.
    """
    key = ("cohort", "patient_id", "subtype")
    # Sorted, because a sum of floats depends on their order.
    sums = amounts.group_by(*key, "hpc").agg(pl.col("amount").sort().sum()).sort(*key, "hpc")
    sums = sums.filter(pl.col("amount").sum().over(key) >= LEAST_TILES)
    sizes = dict(sums.group_by("cohort").agg(pl.col("patient_id").n_unique()).sort("cohort").rows())
    if len(sizes) < 2:
        return
    reference = discovery if discovery in sizes else max(sizes, key=sizes.__getitem__)
    counts = sums.filter(cohort=reference).group_by("subtype").agg(pl.n_unique("patient_id"))
    names = sorted(name for name, count in counts.rows() if count >= _LEAST_IN_PATTERN)
    if len(names) < 2:
        return
    sums = sums.filter(pl.col("subtype").is_in(names))
    wide = sums.pivot("hpc", index=key, values="amount").fill_null(0)
    cohorts = {part["cohort"][0]: _profiles(part, names) for part in wide.partition_by("cohort")}
    for cohort in cohorts if len(cohorts) > 1 else ():
        yield from _match(cohort, reference, cohorts, names, seed, draws)


def _profiles(wide: pl.DataFrame, names: Sequence[str]) -> _Profiles:
    amounts = wide.drop("cohort", "patient_id", "subtype").to_numpy()
    shares = amounts / amounts.sum(axis=1, keepdims=True)
    return _Profiles(shares, class_codes(wide["subtype"], names), patient_codes(wide))


def _match(
    cohort: str,
    reference: str,
    cohorts: dict[str, _Profiles],
    names: Sequence[str],
    seed: int,
    draws: int,
) -> Iterator[PatternMatch]:
    own, known = cohorts[cohort], cohorts[reference]
    patterns = known.patterns(np.arange(len(names)))
    likeness = (
        _likeness_to_others(own)
        if cohort == reference
        else np.sqrt(own.shares) @ np.sqrt(patterns).T
    )
    nearest = likeness.argmax(axis=1)
    matches = class_recalls(nearest, own.labels, own.patients, seed, draws)
    present = np.unique(own.labels)
    # What sets a class apart, since the commonest HPCs would make any two patterns correlate.
    roots = np.sqrt([own.patterns(present), patterns[present]])
    here, there = roots - roots.mean(axis=1, keepdims=True)
    for at, (k, found) in enumerate(matches.classes.items()):
        yield PatternMatch(
            cohort,
            reference,
            names[k],
            int((own.labels == k).sum()),
            *found,
            nearest_subtype=names[int(np.bincount(nearest[own.labels == k]).argmax())],
            correlation=None if cohort == reference else score_correlation(here[at], there[at]),
        )
    if matches.mean and len(present) > 1:
        patients = len(np.unique(own.patients))
        # If the class does not matter, a profile is nearest to a class as often as any other is.
        chance = np.mean([np.isin(nearest[own.labels == k], present).mean() for k in present])
        yield PatternMatch(
            cohort, reference, None, patients, *matches.mean, chance=float(chance) / len(present)
        )


def _likeness_to_others(own: _Profiles) -> Floats:
    """Each profile's Bhattacharyya coefficient with each pattern, made without its patient."""
    likeness = np.empty((len(own.labels), own.labels.max() + 1))
    for k in range(likeness.shape[1]):
        is_member = own.labels == k
        by_patient = np.zeros((own.patients.max() + 1, own.shares.shape[1]))
        by_patient[own.patients[is_member]] = own.shares[is_member]
        others = (by_patient.sum(axis=0) - by_patient[own.patients]).clip(min=0)
        likeness[:, k] = np.sqrt(own.shares * others / others.sum(axis=1, keepdims=True)).sum(
            axis=1
        )
    return likeness
