"""DeLong's test of two sets of scores on the same slides, for each class and for the macro AUC.

A patient's slides are one cluster (Obuchowski, Biometrics 1997). With one slide for each patient,
that is the test of DeLong, DeLong and Clarke-Pearson (Biometrics 1988). Out-of-fold slides are
compared within their fold, and the variance is raised, for the reasons that `accuracy` gives.
"""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from hpc_assets.errors import NotEstimableError
from hpc_assets.subtypes.accuracy import (
    LEAST_PATIENTS,
    Codes,
    Flags,
    Floats,
    comparable_classes,
    is_paired,
)
from hpc_assets.survival.shared_training import VARIANCE_FACTOR

_NORMAL = NormalDist()


class Difference(NamedTuple):
    auc: float
    other_auc: float
    difference: float
    low: float | None
    high: float | None
    p: float | None


class Comparison(NamedTuple):
    classes: dict[int, Difference]
    """Only those with enough patients."""
    macro: Difference
    """Over those classes."""


def compare_aucs(
    scores: Floats, other: Floats, labels: Codes, patients: Codes, folds: Codes | None = None
) -> Comparison:
    strata = np.zeros_like(labels) if folds is None else folds
    patients = np.unique(patients, return_inverse=True)[1]
    classes, total = comparable_classes(labels, patients, strata), int(patients.max()) + 1
    if not classes:
        raise NotEstimableError(
            f"DeLong's test needs {LEAST_PATIENTS} labelled patients in a class and as many in "
            f"the others, and the {total} that both ensembles scored do not give that. Add "
            "labelled patients."
        )
    aucs, deviations = np.empty((2, len(classes))), np.empty((2, len(classes), total))
    for side, each in enumerate((scores, other)):
        for at, k in enumerate(classes):
            aucs[side, at], deviations[side, at] = _deviations(
                each[:, k], labels == k, patients, strata
            )
    paired = (deviations[0] - deviations[1]) * np.sqrt(1 if folds is None else VARIANCE_FACTOR)
    by_class = {k: _difference(aucs[:, at], paired[at]) for at, k in enumerate(classes)}
    # Averaging within a patient before squaring brings in the covariance between classes.
    return Comparison(by_class, _difference(aucs.mean(axis=1), paired.mean(axis=0)))


def _deviations(
    scores: Floats, is_positive: Flags, patients: Codes, folds: Codes
) -> tuple[float, Floats]:
    """The AUC, and a term for each patient. Their squares add up to its variance."""
    # Each slide's number of pairs, and the share of them that are ranked right.
    pairs, placements = np.zeros((2, len(scores)))
    paired = is_paired(is_positive, folds)
    for fold in np.unique(folds[paired]):
        own, rest = (folds == fold) & is_positive, (folds == fold) & ~is_positive
        pairs[own], placements[own] = rest.sum(), _share_below(scores[own], scores[rest])
        pairs[rest], placements[rest] = own.sum(), 1 - _share_below(scores[rest], scores[own])
    auc = float(np.average(placements[is_positive], weights=pairs[is_positive]))
    terms = np.zeros(patients.max() + 1)
    for side in (paired & is_positive, paired & ~is_positive):
        clusters = len(np.unique(patients[side]))
        scale = np.sqrt(clusters / (clusters - 1)) * pairs[side] / pairs[side].sum()
        terms += np.bincount(patients[side], scale * (placements[side] - auc), len(terms))
    return auc, terms


def _share_below(values: Floats, others: Floats) -> Floats:
    ordered = np.sort(others)
    twice = np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")
    return twice / (2 * len(others))


def _difference(aucs: Floats, terms: Floats) -> Difference:
    auc, other = aucs.tolist()
    difference, error = auc - other, float(np.linalg.norm(terms))
    if error < 1e-12:
        # Equal ranks are no evidence of a difference, and any other has no variance to test by.
        p = 1.0 if abs(difference) < 1e-12 else None
        return Difference(auc, other, difference, None, None, p)
    reach = _NORMAL.inv_cdf(0.975) * error
    low, high = max(difference - reach, -1), min(difference + reach, 1)
    return Difference(auc, other, difference, low, high, 2 * _NORMAL.cdf(-abs(difference) / error))
