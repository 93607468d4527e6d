"""The vote of its nearest sampled tiles that gives any tile its HPC."""

import numpy as np
from numpy.typing import NDArray

from hpc_assets.atlas.neighbours import NeighbourSearch


class Voter:
    """Built from a sample's embeddings and its labels, of shape (tiles, resolutions)."""

    def __init__(self, z: NDArray[np.float32], labels: NDArray[np.int32], neighbours: int) -> None:
        if labels.ndim != 2 or len(labels) != len(z) or (labels < 0).any():
            raise ValueError("Labels must be 0 or more, with one row for each sampled tile.")
        self._search = NeighbourSearch(z, neighbours)
        self._labels = np.ascontiguousarray(labels.T, dtype=np.int32)

    def __call__(
        self, queries: NDArray[np.float32]
    ) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """Each tile's HPC and the share of the votes that it won, both (tiles, resolutions)."""
        hpc = np.empty((len(queries), len(self._labels)), np.int32)
        vote_share = np.empty(hpc.shape, np.float32)
        for block in self._search.blocks(len(queries)):
            rows, _ = self._search(queries[block])
            for column, labels in enumerate(self._labels):
                hpc[block, column], vote_share[block, column] = _majority(labels[rows])
        return hpc, vote_share


def _majority(votes: NDArray[np.int32]) -> tuple[NDArray[np.int32], NDArray[np.float64]]:
    """Each row's commonest value, ties to the lower, and its share of the row.

    Counting runs of the sorted votes takes the same memory however many clusters there are.
    """
    votes = np.sort(votes, axis=1)
    position = np.arange(votes.shape[1], dtype=np.int32)
    is_run_start = np.diff(votes, axis=1, prepend=np.int32(-1)) != 0
    run_length = position + 1 - np.maximum.accumulate(position * is_run_start, axis=1)
    winner = (np.arange(len(votes)), run_length.argmax(axis=1))
    return votes[winner], run_length[winner] / votes.shape[1]
