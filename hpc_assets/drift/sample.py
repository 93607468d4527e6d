"""What is measured on a random sample of a slide's clean tiles."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

SIZES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
"""Few tiles give noisy means, so slides are only compared on equally many: one of these."""


class Sample(NamedTuple):
    """A row for each tile, in random order, so that the first few are a random sample too."""

    hpc: NDArray[np.int32]
    vote_share: NDArray[np.float32]
    distance: NDArray[np.float32]
    colour: NDArray[np.float32]
    """The means of L, a and b, and their standard deviations. All are 0 without pixels."""

    def first(self, size: int) -> "Sample":
        return Sample(
            self.hpc[:size], self.vote_share[:size], self.distance[:size], self.colour[:size]
        )


def draw_rows(tile_count: int, seed: int) -> NDArray[np.int64]:
    return np.random.default_rng(seed).permutation(tile_count)[: SIZES[-1]]
