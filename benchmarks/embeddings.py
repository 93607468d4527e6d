"""Synthetic embeddings that are about as hard to cluster as a Barlow Twins encoder's.

Phenotypes of very different sizes overlap in a space of few dimensions. A tile mixes two of them,
and shares a shift with its slide. A fixed random network bends that space into 128 dimensions.
"""

import numpy as np
from numpy.typing import NDArray

PHENOTYPES, DIMENSIONS = 60, 128
_LATENT, _HIDDEN = 24, 256


class Tissue:
    def __init__(self) -> None:
        rng = np.random.default_rng(0)
        families = rng.standard_normal((8, _LATENT))
        self._centres = families[np.arange(PHENOTYPES) % 8] + 0.7 * rng.standard_normal(
            (PHENOTYPES, _LATENT)
        )
        self._spreads = rng.uniform(0.3, 1.1, (PHENOTYPES, _LATENT))
        self._commonness = rng.lognormal(0, 0.7, PHENOTYPES)
        self._inner = (rng.standard_normal((_LATENT, _HIDDEN)) / _LATENT**0.5).astype(np.float32)
        self._outer = (rng.standard_normal((_HIDDEN, DIMENSIONS)) / 12).astype(np.float32)

    def shares(self, rng: np.random.Generator) -> NDArray[np.float64]:
        """One patient's phenotypes."""
        return rng.dirichlet(30 * self._commonness / self._commonness.sum())

    def slide(
        self, shares: NDArray[np.float64], tiles: int, rng: np.random.Generator
    ) -> NDArray[np.float32]:
        main, minor = rng.choice(PHENOTYPES, (2, tiles), p=shares)
        mixed = rng.beta(0.6, 4, (tiles, 1))
        latent = (1 - mixed) * self._centres[main] + mixed * self._centres[minor]
        latent += self._spreads[main] * rng.standard_normal((tiles, _LATENT))
        latent += 0.2 * rng.standard_normal(_LATENT)
        z = np.tanh(latent.astype(np.float32) @ self._inner) @ self._outer
        return np.asarray(z + 0.15 * rng.standard_normal(z.shape, np.float32), np.float32)

    def tiles(self, count: int, seed: int) -> NDArray[np.float32]:
        """From 400 slides."""
        rng = np.random.default_rng(seed)
        sizes = map(len, np.array_split(np.arange(count), 400))
        return np.concatenate([self.slide(self.shares(rng), size, rng) for size in sizes])
