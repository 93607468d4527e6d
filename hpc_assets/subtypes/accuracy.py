"""One-vs-rest AUC, ROC curves and class-balanced accuracy, with a bootstrap of patients.

Classes are numbered from 0, and scores are slides by classes. A patient's slides share a label.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpc_assets.survival.bootstrap import percentile_interval, resamples

Floats = NDArray[np.float64]
Codes = NDArray[np.intp]

LEAST_PATIENTS = 5
"""Of a class. With fewer, intervals are far too narrow and DeLong's test rejects too often."""


class Estimate(NamedTuple):
    value: float
    low: float | None
    high: float | None


class ByClass(NamedTuple):
    classes: dict[int, Estimate]
    """Only those for which the statistic exists."""
    mean: Estimate | None


def class_aucs(scores: Floats, labels: Codes, patients: Codes, seed: int, draws: int) -> ByClass:
    """Ties count a half. A class needs slides of its own, and of another class."""
    classes = np.unique(labels)
    if len(classes) < 2:
        return ByClass({}, None)
    # Each slide's cell, for each class, in an array of (rest or own, class, distinct score).
    levels = np.array([np.unique(scores[:, k], return_inverse=True)[1] for k in classes])
    shape = (2, len(classes), int(levels.max()) + 1)
    is_own, row = (labels == classes[:, None]).astype(int), np.arange(len(classes))[:, None]
    cells = np.ravel_multi_index((is_own, row, levels), shape).ravel()

    def aucs(copies: Codes) -> Floats:
        weights = np.tile(copies, len(classes))
        rest, own = np.bincount(cells, weights, np.prod(shape)).reshape(shape)
        wins = (own * (rest.cumsum(axis=1) - rest / 2)).sum(axis=1)
        return np.asarray(wins / (own.sum(axis=1) * rest.sum(axis=1)))

    resampled = _slide_copies(labels, patients, seed, draws)
    return _estimates(aucs, labels, resampled, comparable_classes(labels, patients))


def class_recalls(calls: Codes, labels: Codes, patients: Codes, seed: int, draws: int) -> ByClass:
    """The share of each class's slides that are called right, and the average accuracy."""
    classes, own = np.unique(labels, return_inverse=True)
    if not len(classes):
        return ByClass({}, None)

    def recalls(copies: Codes) -> Floats:
        return np.bincount(own, copies * (calls == labels)) / np.bincount(own, copies)

    large = [k for k, n in patients_by_class(labels, patients).items() if n >= LEAST_PATIENTS]
    return _estimates(recalls, labels, _slide_copies(labels, patients, seed, draws), large)


def roc_curve(scores: Floats, is_positive: NDArray[np.bool_]) -> tuple[Floats, Floats, Floats]:
    """Falling thresholds, with the shares of negatives and of positives that reach each."""
    levels, level = np.unique(-scores, return_inverse=True)
    false, true = (np.bincount(level, side).cumsum() for side in (~is_positive, is_positive))
    return -levels, false / false[-1], true / true[-1]


def patients_by_class(labels: Codes, patients: Codes) -> dict[int, int]:
    return {int(k): len(np.unique(patients[labels == k])) for k in np.unique(labels)}


def comparable_classes(labels: Codes, patients: Codes) -> list[int]:
    """Those with enough patients, both of their own and in the rest."""
    sizes = patients_by_class(labels, patients)
    total = sum(sizes.values())
    return [k for k, size in sizes.items() if min(size, total - size) >= LEAST_PATIENTS]


def _estimates(
    statistic: Callable[[Codes], Floats],
    labels: Codes,
    resampled: Iterable[Codes],
    with_interval: Collection[int],
) -> ByClass:
    values = statistic(np.ones(len(labels), np.intp))
    drawn = np.array([statistic(copies) for copies in resampled])
    classes = {
        k: _estimate(values[at], drawn[:, at], k in with_interval)
        for at, k in enumerate(np.unique(labels).tolist())
    }
    mean = _estimate(values.mean(), drawn.mean(axis=1), len(with_interval) == len(classes))
    return ByClass(classes, mean)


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
