import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from hpc_assets.subtypes.accuracy import class_aucs, class_recalls, roc_curve


def sample(seed, sizes):
    """Scores have many ties."""
    labels = np.repeat(range(len(sizes)), sizes)
    noise = np.random.default_rng(seed).integers(6, size=(len(labels), len(sizes)))
    return (noise + 2 * np.eye(len(sizes))[labels]) / 8, labels, np.arange(len(labels))


@given(st.integers(0, 999), st.lists(st.integers(1, 9), min_size=2, max_size=4))
def test_values_equal_scikit_learns(seed, sizes):
    scores, labels, patients = sample(seed, sizes)
    aucs = class_aucs(scores, labels, patients, 0, 2)
    expected = [metrics.roc_auc_score(labels == k, scores[:, k]) for k in range(len(sizes))]
    assert [each.value for each in aucs.classes.values()] == pytest.approx(expected)
    assert aucs.mean.value == pytest.approx(np.mean(expected))
    calls = scores.argmax(axis=1)
    accuracy = class_recalls(calls, labels, patients, 0, 2).mean.value
    assert accuracy == pytest.approx(metrics.balanced_accuracy_score(labels, calls))
    false, true, thresholds = metrics.roc_curve(labels == 0, scores[:, 0], drop_intermediate=False)
    assert np.allclose(roc_curve(scores[:, 0], labels == 0), [thresholds[1:], false[1:], true[1:]])


def test_a_class_needs_patients_for_an_auc_and_five_for_an_interval():
    scores, labels, patients = sample(0, [8, 0, 4, 5])
    aucs = class_aucs(scores, labels, patients, 0, 20)
    for found in (aucs, class_recalls(scores.argmax(axis=1), labels, patients, 0, 20)):
        assert {k: each.low is None for k, each in found.classes.items()} == {0: 0, 2: 1, 3: 0}
        mean = np.mean([each.value for each in found.classes.values()])
        assert found.mean == (pytest.approx(mean), None, None)
    assert class_aucs(scores[:12], labels[:12], patients[:12], 0, 20).classes[0].low is None
    assert class_aucs(scores[:8], labels[:8], patients[:8], 0, 20) == ({}, None)


def test_copies_of_a_patients_slide_do_not_narrow_the_interval():
    scores, labels, patients = sample(1, [15, 20, 10])
    thrice = np.random.default_rng(0).permutation(np.tile(patients, 3))
    once = class_aucs(scores, labels, patients, 0, 100).mean
    assert class_aucs(scores[thrice], labels[thrice], thrice, 0, 100).mean == pytest.approx(once)


def test_the_interval_equals_a_plain_bootstraps():
    scores, labels, patients = sample(2, [30, 50])
    rng, (negatives, positives) = np.random.default_rng(1), np.split(scores[:, 1], [30])
    gaps = rng.choice(positives, (2000, 50, 1)) - rng.choice(negatives, (2000, 1, 30))
    expected = np.percentile((np.sign(gaps).mean(axis=(1, 2)) + 1) / 2, [2.5, 97.5])
    found = class_aucs(scores, labels, patients, 0, 2000).classes[1]
    assert found[1:] == pytest.approx(expected, abs=0.01)
