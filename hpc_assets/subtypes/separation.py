"""How well a network's features tell two cohorts apart."""

import numpy as np
from numpy.typing import NDArray

LEAST_PATIENTS = 3


def separation(
    features: NDArray[np.float32], is_other: NDArray[np.bool_], patients: NDArray[np.int64]
) -> float | None:
    """A logistic probe's AUC on the tiles of patients that it was not fitted on; 0.5 is chance.

    The probe is fitted afresh, since an adversary can be fooled by features that still differ.
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import PredefinedSplit, cross_val_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    splits = np.empty(len(patients), int)
    for side in (is_other, ~is_other):
        distinct, numbers = np.unique(patients[side], return_inverse=True)
        if len(distinct) < LEAST_PATIENTS:
            return None
        splits[side] = numbers % LEAST_PATIENTS
    probe = make_pipeline(StandardScaler(), LogisticRegression(solver="newton-cg", max_iter=500))
    values = features.astype(np.float64)
    aucs = cross_val_score(probe, values, is_other, cv=PredefinedSplit(splits), scoring="roc_auc")
    return float(aucs.mean())
