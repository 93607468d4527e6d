"""How far assessors agree on the tissues of the HPCs."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from hpc_assets.assessment.labels import ranked

Shares = Mapping[str, float]


def overlap(described: Sequence[Shares]) -> float:
    """The share of the tissue that two assessors give alike, as a mean over all pairs."""
    pairs = combinations(described, 2)
    return float(np.mean([sum(min(a[t], b.get(t, 0)) for t in a) for a, b in pairs]))


def main_tissue(shares: Shares) -> Shares:
    return {ranked(shares)[0]: 1}


def krippendorff_alpha(units: Sequence[Sequence[Shares]]) -> float | None:
    """With squared Euclidean distances, which on `main_tissue` give the nominal alpha.

    A unit is an HPC with each assessor's shares. None if the answers do not vary at all.
    """
    tissues = sorted({tissue for unit in units for shares in unit for tissue in shares})
    rated = [
        np.array([[shares.get(tissue, 0) for tissue in tissues] for shares in unit])
        for unit in units
        if len(unit) > 1
    ]
    if not rated or (expected := _spread(np.concatenate(rated))) < 1e-12:
        return None
    return 1 - sum(map(_spread, rated)) / expected


def _spread(values: NDArray[np.float64]) -> float:
    """Half the sum of squared distances over all ordered pairs, over one less than their number."""
    return float(len(values) * values.var(axis=0, ddof=1).sum())
