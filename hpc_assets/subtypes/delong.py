"""DeLong's test of two sets of scores on the same slides, for each class and for the macro AUC.

A patient's slides are one cluster (Obuchowski, Biometrics 1997). With one slide for each patient,
that is the test of DeLong, DeLong and Clarke-Pearson (Biometrics 1988).
"""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpc_assets.errors import NotEstimableError
from hpc_assets.subtypes.accuracy import LEAST_PATIENTS, Codes, Floats, comparable_classes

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


def compare_aucs(scores: Floats, other: Floats, labels: Codes, patients: Codes) -> Comparison:
    patients = np.unique(patients, return_inverse=True)[1]
    classes, total = comparable_classes(labels, patients), int(patients.max()) + 1
    if not classes:
        raise NotEstimableError(
            f"DeLong's test needs {LEAST_PATIENTS} labelled patients in a class and as many in "
            f"the others, and the {total} that both ensembles scored do not give that. Add "
            "labelled patients."
        )
    aucs, deviations = np.empty((2, len(classes))), np.empty((2, len(classes), total))
    for side, each in enumerate((scores, other)):
        for at, k in enumerate(classes):
            aucs[side, at], deviations[side, at] = _deviations(each[:, k], labels == k, patients)
    paired = deviations[0] - deviations[1]
    by_class = {k: _difference(aucs[:, at], paired[at]) for at, k in enumerate(classes)}
    # Averaging within a patient before squaring brings in the covariance between classes.
    return Comparison(by_class, _difference(aucs.mean(axis=1), paired.mean(axis=0)))


def _deviations(
    scores: Floats, is_positive: NDArray[np.bool_], patients: Codes
) -> tuple[float, Floats]:
    """The AUC, and a term for each patient. Their squares add up to its variance."""
    wins = _share_below(scores[is_positive], scores[~is_positive])
    losses = 1 - _share_below(scores[~is_positive], scores[is_positive])
    auc, terms = float(wins.mean()), np.zeros(patients.max() + 1)
    for placements, owners in ((wins, patients[is_positive]), (losses, patients[~is_positive])):
        clusters = len(np.unique(owners))
        scale = np.sqrt(clusters / (clusters - 1)) / len(placements)
        terms += scale * np.bincount(owners, placements - auc, len(terms))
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
