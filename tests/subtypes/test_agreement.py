import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score

from hpc_assets.subtypes.agreement import call_agreement, score_correlation


def test_kappa_equals_scikit_learns_and_its_interval_cohens():
    rng = np.random.default_rng(0)
    first = rng.choice([0, 1, 3], 400, p=[0.5, 0.3, 0.2])
    second = np.where(rng.random(400) < 0.6, first, rng.integers(4, size=400))
    equal, kappa, low, high = call_agreement(first, second, 0, 500)
    assert (equal, kappa) == pytest.approx(
        (np.mean(first == second), cohen_kappa_score(first, second))
    )
    error = np.sqrt(equal * (1 - equal) / 400) * (1 - kappa) / (1 - equal)
    assert (low, high) == pytest.approx((kappa - 1.96 * error, kappa + 1.96 * error), abs=0.015)


def test_what_does_not_vary_has_no_kappa_or_correlation():
    assert call_agreement(np.ones(5, int), np.ones(5, int), 0, 20) == (1, None, None, None)
    assert call_agreement(np.arange(2), np.arange(2), 0, 20) == (1, 1, None, None)
    assert score_correlation(np.full(5, 0.1), np.arange(5)) is None
    assert score_correlation(np.arange(2), np.arange(2)) is None
