"""The part of the training tiles' vote share that a new slide's tiles would not have.

Leaving a patient's votes out is not enough: a tile of the atlas has also drawn its neighbours into
one cluster. The same slides' other tiles show by how much.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hpc_assets.drift.sample import Sample

_PRIOR_SD = 0.02
"""Of the optimism. It matters only when nearly every tile is in the atlas."""


def without_optimism(
    samples: Sequence[Sample], in_atlas: Sequence[NDArray[np.bool_]]
) -> tuple[list[Sample], float]:
    """The corrected samples, and the variance that the correction adds to their mean."""
    if not any(rows.any() for rows in in_atlas):
        return list(samples), 0
    shares = np.concatenate([sample.vote_share for sample in samples], dtype=np.float64)
    is_inside = np.concatenate(in_atlas)
    inside, outside = shares[is_inside], shares[~is_inside]
    optimism, weight = 0.0, 0.0
    if len(outside):
        error = shares.var() * (1 / len(inside) + 1 / len(outside))
        weight = _PRIOR_SD**2 / (_PRIOR_SD**2 + error)
        optimism = weight * (inside.mean() - outside.mean())
    corrected = [
        sample._replace(vote_share=(sample.vote_share - optimism * rows).astype(np.float32))
        for sample, rows in zip(samples, in_atlas, strict=True)
    ]
    return corrected, float((1 - weight) * (_PRIOR_SD * is_inside.mean()) ** 2)
