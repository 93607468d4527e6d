"""The neighbour search's shortlists and the vote's count on a GPU. The results are the CPU's."""

import threading

import numpy as np
import torch
from numpy.typing import NDArray

from hpc_assets.atlas.shortlist import Groups, Shortlist, take_groups
from hpc_assets.threads import slices

_VALUES_AT_ONCE = 2**26


class TopRows:
    """A `Shortlister`."""

    def __init__(self, matrix: NDArray[np.float32], device: str, groups: Groups = None) -> None:
        # The search's bound on rounding is float32's, and TF32 keeps only 10 bits.
        torch.set_float32_matmul_precision("highest")
        self._matrix = torch.from_numpy(matrix).to(device)
        self._groups = None if groups is None else torch.from_numpy(groups).to(device)
        self._turn = threading.Lock()

    def __call__(
        self, queries: NDArray[np.float32], width: int, groups: Groups = None
    ) -> Shortlist:
        matrix, width = self._matrix, min(width, len(self._matrix))
        # One thread's scores at a time are held, while the others work on their shortlists.
        with self._turn:
            best = [
                self._scores(queries[part], take_groups(groups, part)).topk(
                    width, largest=False, sorted=False
                )
                for part in slices(len(queries), max(1, _VALUES_AT_ONCE // len(matrix)))
            ]
            scores = torch.cat([each.values for each in best]).cpu().numpy()
            rows = torch.cat([each.indices for each in best]).int().cpu().numpy()
        is_whole = width == len(matrix)
        floor = np.full(len(scores), np.inf, np.float32) if is_whole else scores.max(axis=1)
        return Shortlist(scores, rows, floor)

    def _scores(self, queries: NDArray[np.float32], groups: Groups) -> torch.Tensor:
        scores = torch.from_numpy(queries).to(self._matrix.device) @ self._matrix.T
        if groups is not None and self._groups is not None:
            own = torch.from_numpy(groups).to(scores.device)
            scores.masked_fill_(own[:, None] == self._groups, torch.inf)
        return scores


class DeviceTally:
    """As `voting.Tally`."""

    def __init__(self, labels: NDArray[np.int32], device: str) -> None:
        self._labels = torch.from_numpy(labels.astype(np.int64)).to(device)
        self._hpcs = int(labels.max()) + 1

    def __call__(self, rows: NDArray[np.int32]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        resolutions, winners = self._labels.shape[1], []
        voters = torch.from_numpy(rows).to(self._labels.device)
        for part in torch.split(voters, max(1, _VALUES_AT_ONCE // (self._hpcs * resolutions))):
            votes = self._labels[part]
            counts = votes.new_zeros(len(part), self._hpcs, resolutions)
            counts.scatter_add_(1, votes, torch.ones_like(votes))
            # Of equal counts, argmax gives the first.
            winners.append(torch.stack([counts.argmax(1), counts.amax(1)]))
        hpc, won = torch.cat(winners, 1).int().cpu().numpy()
        return hpc, won
