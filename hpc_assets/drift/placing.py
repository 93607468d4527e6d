"""Where tiles lie in the atlas, as if their own patient had never been in it."""

import numpy as np
from numpy.typing import NDArray

from hpc_assets.atlas.neighbours import NeighbourSearch


class Placer:
    """Built from the atlas's tiles and their HPCs. No patient has over `most_own` of them."""

    def __init__(
        self,
        z: NDArray[np.float32],
        labels: NDArray[np.int32],
        neighbours: int,
        most_own: int,
        device: str | None = None,
    ) -> None:
        self._search = NeighbourSearch(z, neighbours + most_own, device)
        self._labels, self._neighbours = labels, neighbours

    def __call__(
        self, queries: NDArray[np.float32], own: NDArray[np.int32]
    ) -> tuple[NDArray[np.int32], NDArray[np.float64], NDArray[np.float64]]:
        """Each tile's HPC, vote share and mean distance, by its neighbours but the rows `own`."""
        if len(own) == len(self._labels):
            own = own[:0]
        count = min(self._neighbours, len(self._labels) - len(own))
        rows, distances = self._search.narrowed(count + len(own))(queries)
        others = np.argsort(np.isin(rows, own), axis=1, kind="stable")[:, :count]
        voters = self._labels[np.take_along_axis(rows, others, axis=1)]
        votes = np.zeros((len(queries), self._labels.max() + 1), np.int32)
        np.add.at(votes, (np.arange(len(queries))[:, None], voters), 1)
        distance = np.take_along_axis(distances, others, axis=1).mean(axis=1, dtype=np.float64)
        return votes.argmax(axis=1).astype(np.int32), votes.max(axis=1) / count, distance
