"""A uniform sample of tiles from many slides, without listing every tile."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def sample_rows(counts: Sequence[int], size: int, seed: Sequence[int]) -> list[NDArray[np.int64]]:
    """For each slide, the ascending rows drawn from it. At most `size` in all, none twice."""
    ends = np.cumsum(counts, dtype=np.int64)
    total = int(sum(counts))
    drawn = np.sort(np.random.default_rng(seed).choice(total, min(size, total), replace=False))
    parts = np.split(drawn, np.searchsorted(drawn, ends))[:-1]
    return [part - (end - count) for part, end, count in zip(parts, ends, counts, strict=True)]
