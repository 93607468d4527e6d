"""A random forest from scores to a call, kept as plain arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Forest = dict[str, NDArray[Any]]

_TREES = 500


def fit_forest(
    scores: NDArray[np.float64], classes: NDArray[np.int64], weights: NDArray[np.float64], seed: int
) -> Forest:
    """Every class from 0 must be present. Each counts alike, however rare."""
    from sklearn.ensemble import RandomForestClassifier

    balanced = weights / np.bincount(classes, weights)[classes]
    model = RandomForestClassifier(_TREES, random_state=seed).fit(scores, classes, balanced)
    trees = [estimator.tree_ for estimator in model.estimators_]
    roots = np.cumsum([0, *(tree.node_count for tree in trees)])[:-1]
    children = [
        # A leaf leads to itself.
        root + np.where(pair < 0, np.arange(tree.node_count)[:, None], pair)
        for root, tree in zip(roots, trees, strict=True)
        for pair in [np.column_stack([tree.children_left, tree.children_right])]
    ]
    return {
        "roots": roots,
        "children": np.concatenate(children),
        "feature": np.concatenate([tree.feature for tree in trees]).clip(min=0),
        "threshold": np.concatenate([tree.threshold for tree in trees]),
        "votes": np.concatenate([tree.value[:, 0] for tree in trees]),
    }


def forest_votes(forest: Forest, scores: NDArray[np.float64]) -> NDArray[np.float64]:
    """Samples by classes."""
    votes = np.empty((len(scores), forest["votes"].shape[1]))
    # scikit-learn placed the thresholds between float32 values.
    for at, sample in enumerate(scores.astype(np.float32)):
        nodes, before = forest["roots"], None
        while before is None or (nodes != before).any():
            goes_right = sample[forest["feature"][nodes]] > forest["threshold"][nodes]
            nodes, before = forest["children"][nodes, goes_right.astype(int)], nodes
        votes[at] = forest["votes"][nodes].mean(axis=0)
    return votes
