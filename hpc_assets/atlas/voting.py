"""The vote of its nearest sampled tiles that gives any tile its HPC."""

import numpy as np
from numpy.typing import NDArray

from hpc_assets.atlas.neighbours import NeighbourSearch
from hpc_assets.threads import slices

_COUNTS_AT_ONCE = 2**18


class Voter:
    """Built from a sample's embeddings and its labels, of shape (tiles, resolutions)."""

    def __init__(
        self,
        z: NDArray[np.float32],
        labels: NDArray[np.int32],
        neighbours: int,
        device: str | None = None,
    ) -> None:
        if labels.ndim != 2 or len(labels) != len(z) or (labels < 0).any():
            raise ValueError("Labels must be 0 or more, with one row for each sampled tile.")
        self._search, self._resolutions = NeighbourSearch(z, neighbours, device), labels.shape[1]
        if device:
            from hpc_assets.atlas.on_device import DeviceTally

            self._tally: Tally | DeviceTally = DeviceTally(labels, device)
        else:
            self._tally = Tally(labels)

    def __call__(
        self, queries: NDArray[np.float32]
    ) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """Each tile's HPC and the share of the votes that it won, both (tiles, resolutions)."""
        hpc = np.empty((len(queries), self._resolutions), np.int32)
        vote_share = np.empty(hpc.shape, np.float32)

        def vote(block: slice, nearest: NDArray[np.int32]) -> None:
            hpc[block], won = self._tally(nearest)
            vote_share[block] = won / self._search.count

        self._search.each_block(queries, vote, "Voting")
        return hpc, vote_share


class Tally:
    """The commonest label among each line of rows, ties to the lower, and its votes."""

    def __init__(self, labels: NDArray[np.int32]) -> None:
        self._labels = np.ascontiguousarray(labels.T, dtype=np.int32)
        self._hpcs = [int(most) + 1 for most in labels.max(axis=0)]

    def __call__(self, rows: NDArray[np.int32]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        hpc, won = np.empty((2, len(rows), len(self._labels)), np.int32)
        voters = rows.astype(np.intp)
        for column, (labels, hpcs) in enumerate(zip(self._labels, self._hpcs, strict=True)):
            for block in slices(len(rows), _COUNTS_AT_ONCE // hpcs):
                cells = (block.stop - block.start) * hpcs
                votes = labels.take(voters[block]) + np.arange(0, cells, hpcs)[:, None]
                counts = np.bincount(votes.ravel(), minlength=cells).reshape(-1, hpcs)
                hpc[block, column], won[block, column] = counts.argmax(axis=1), counts.max(axis=1)
        return hpc, won
