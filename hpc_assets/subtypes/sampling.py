"""Drawing tiles so that every group, and every slide within a group, counts alike."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]


class BalancedSampler:
    """Tiles are numbered from `first`, slide after slide."""

    def __init__(self, groups: Sequence[int], tile_counts: Sequence[int], first: int = 0) -> None:
        self._counts = np.array(tile_counts, np.int64)
        self._starts = first + np.cumsum(self._counts) - self._counts
        self._slides = np.argsort(groups, kind="stable")
        self.groups, self._sizes = np.unique(groups, return_counts=True)

    def draw(self, count: int, rng: np.random.Generator) -> tuple[Numbers, Numbers]:
        """Tile numbers and their groups, whose counts differ by one at most."""
        places = np.resize(rng.permutation(len(self.groups)), count)
        offsets = (np.cumsum(self._sizes) - self._sizes)[places]
        slides = self._slides[offsets + rng.integers(self._sizes[places])]
        return self._starts[slides] + rng.integers(self._counts[slides]), self.groups[places]
