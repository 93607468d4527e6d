"""One-vs-rest AUC, ROC curves and balanced accuracy, with a bootstrap of patients.

Classes are numbered from 0, and scores are slides by classes. A patient's slides share a label.

Out-of-fold slides come with `folds`, which numbers the model that scored each. The folds' models
favour different classes, and a model that lacks many patients of a class has them in its held-out
fold. An AUC over pooled folds would measure that, so only slides of one fold are compared. The
intervals are also widened, because the folds' models share training patients.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpc_assets.survival.bootstrap import percentile_interval, resamples
from hpc_assets.survival.shared_training import widened

Floats = NDArray[np.float64]
Codes = NDArray[np.intp]
Flags = NDArray[np.bool_]

LEAST_PATIENTS = 5
"""Of a class. With fewer, intervals are far too narrow and DeLong's test rejects too often."""
LEAST_RECALL = 0.2
"""A class with a lower recall counts as almost never called."""


class Estimate(NamedTuple):
    value: float
    low: float | None
    high: float | None


class ByClass(NamedTuple):
    classes: dict[int, Estimate]
    """Only those for which the statistic exists."""
    mean: Estimate | None


def class_aucs(
    scores: Floats,
    labels: Codes,
    patients: Codes,
    seed: int,
    draws: int,
    folds: Codes | None = None,
) -> ByClass:
    """The share of pairs of slides, one of the class and one not, that its score ranks right.

    Ties count a half. A class without such a pair has no AUC.
    """
    strata = np.zeros_like(labels) if folds is None else folds
    classes = np.array([k for k in np.unique(labels) if is_paired(labels == k, strata).any()])
    if not len(classes):
        return ByClass({}, None)
    # Each slide's cell, for each class, in an array of (rest or own, class, fold, distinct score).
    levels = np.array([np.unique(scores[:, k], return_inverse=True)[1] for k in classes])
    shape = (2, len(classes), int(strata.max()) + 1, int(levels.max()) + 1)
    is_own, row = (labels == classes[:, None]).astype(int), np.arange(len(classes))[:, None]
    cells = np.ravel_multi_index((is_own, row, strata, levels), shape).ravel()

    def aucs(copies: Codes) -> Floats:
        weights = np.tile(copies, len(classes))
        rest, own = np.bincount(cells, weights, np.prod(shape)).reshape(shape)
        wins = (own * (rest.cumsum(axis=2) - rest / 2)).sum(axis=(1, 2))
        pairs = (own.sum(axis=2) * rest.sum(axis=2)).sum(axis=1)
        # A draw that leaves a class without a pair says nothing of it.
        return np.asarray(np.divide(wins, pairs, out=np.full(len(classes), 0.5), where=pairs > 0))

    large = comparable_classes(labels, patients, strata)
    found = _bootstrap(aucs, classes, large, labels, patients, seed, draws)
    return found if folds is None else _widened(found)


def class_recalls(
    calls: Codes,
    labels: Codes,
    patients: Codes,
    seed: int,
    draws: int,
    is_out_of_fold: bool = False,
) -> ByClass:
    """The share of each class's slides that are called right. Their mean is balanced accuracy."""
    found = class_means((calls == labels).astype(float), labels, patients, seed, draws)
    return _widened(found) if is_out_of_fold else found


def class_means(values: Floats, labels: Codes, patients: Codes, seed: int, draws: int) -> ByClass:
    """The mean of `values` over each class's slides, and the mean of those means."""
    classes, own = np.unique(labels, return_inverse=True)
    if not len(classes):
        return ByClass({}, None)

    def means(copies: Codes) -> Floats:
        return np.bincount(own, copies * values) / np.bincount(own, copies)

    large = [k for k, n in patients_by_class(labels, patients).items() if n >= LEAST_PATIENTS]
    return _bootstrap(means, classes, large, labels, patients, seed, draws)


def balanced_accuracy(calls: NDArray[Any], labels: NDArray[Any]) -> float:
    """The mean recall of the classes in `labels`."""
    return float(np.mean([(calls[labels == k] == k).mean() for k in np.unique(labels)]))


def paired_p(gains: Floats, labels: Codes, patients: Codes, seed: int, draws: int) -> float:
    """Two-sided p for the mean over classes of `gains`, which is one caller's hit less another's.

    The two callers are swapped at random in each patient. With one class and one slide for each
    patient, this draws from the null of McNemar's exact test.
    """
    terms = np.bincount(patients, gains / np.bincount(labels)[labels])
    terms, rng = terms[terms != 0], np.random.default_rng(seed)
    sums = np.array([rng.choice([-1, 1], len(terms)) @ terms for _ in range(draws)])
    return float(1 + (np.abs(sums) >= abs(terms.sum()) - 1e-9).sum()) / (1 + draws)


def roc_curve(scores: Floats, is_positive: Flags) -> tuple[Floats, Floats, Floats]:
    """Falling thresholds, with the shares of negatives and of positives that reach each."""
    levels, level = np.unique(-scores, return_inverse=True)
    false, true = (np.bincount(level, side).cumsum() for side in (~is_positive, is_positive))
    return -levels, false / false[-1], true / true[-1]


def patients_by_class(labels: Codes, patients: Codes) -> dict[int, int]:
    return {int(k): len(np.unique(patients[labels == k])) for k in np.unique(labels)}


def is_paired(is_own: Flags, folds: Codes) -> Flags:
    """Whether each slide's fold has slides both of the class and of the rest."""
    return np.isin(folds, np.intersect1d(folds[is_own], folds[~is_own]))


def comparable_classes(labels: Codes, patients: Codes, folds: Codes) -> list[int]:
    """Those with enough patients to compare, both of their own and in the rest."""

    def fewest(is_own: Flags) -> int:
        paired = is_paired(is_own, folds)
        return min(len(np.unique(patients[paired & side])) for side in (is_own, ~is_own))

    return [k for k in np.unique(labels).tolist() if fewest(labels == k) >= LEAST_PATIENTS]


def _bootstrap(
    statistic: Callable[[Codes], Floats],
    classes: Codes,
    with_interval: Collection[int],
    labels: Codes,
    patients: Codes,
    seed: int,
    draws: int,
) -> ByClass:
    """`statistic` takes the number of copies of each slide, and gives a value for each class."""
    values = statistic(np.ones(len(labels), np.intp))
    drawn = np.array([statistic(copies) for copies in _slide_copies(labels, patients, seed, draws)])
    by_class = {
        k: _estimate(values[at], drawn[:, at], k in with_interval)
        for at, k in enumerate(classes.tolist())
    }
    mean = _estimate(values.mean(), drawn.mean(axis=1), len(with_interval) == len(by_class))
    return ByClass(by_class, mean)


def _widened(found: ByClass) -> ByClass:
    def widen(each: Estimate) -> Estimate:
        if each.low is None or each.high is None:
            return each
        return Estimate(each.value, *widened(each.value, each.low, each.high))

    classes = {k: widen(each) for k, each in found.classes.items()}
    return ByClass(classes, found.mean and widen(found.mean))


def _estimate(value: float, drawn: Floats, has_interval: bool) -> Estimate:
    interval = percentile_interval(drawn.tolist()) if has_interval else None
    return Estimate(float(value), *(interval or (None, None)))


def _slide_copies(labels: Codes, patients: Codes, seed: int, draws: int) -> Iterator[Codes]:
    """Patients are drawn within their class, so every draw's mean is over the same classes."""
    members, member = np.unique(np.c_[labels, patients], axis=0, return_inverse=True)
    sizes = np.unique(members[:, 0], return_counts=True)[1].tolist()
    seeds = np.random.SeedSequence(seed).generate_state(len(sizes)).tolist()
    streams = (resamples(size, own, draws) for size, own in zip(sizes, seeds, strict=True))
    for parts in zip(*streams, strict=True):
        yield np.concatenate(parts)[member]
