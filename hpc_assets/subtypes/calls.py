"""From tiles' probabilities to scores, and from scores to calls."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hpc_assets.subtypes.forest import Forest, forest_votes

Floats = NDArray[np.float64]


def score_tiles(probabilities: NDArray[np.float32]) -> tuple[Floats, Floats]:
    """Each class's share of the tiles, and its mean probability."""
    tiles, classes = probabilities.shape
    counts = np.bincount(probabilities.argmax(axis=1), minlength=classes)
    return counts / tiles, probabilities.mean(axis=0, dtype=np.float64)


def make_calls(
    scores: Floats,
    mean_probabilities: Floats,
    classes: Sequence[str],
    secondary_share: float,
    forest: Forest | None,
) -> pl.DataFrame:
    """For each row of scores: call, secondary_call, entropy and called_by."""
    from scipy.special import entr

    # Pooled shares that are equal may differ in their last bit.
    by_score = (mean_probabilities, scores.round(12))
    ranked = np.lexsort(by_score)[:, ::-1]
    call = np.lexsort((*by_score, forest_votes(forest, scores)))[:, -1] if forest else ranked[:, 0]
    other = np.where(ranked[:, 0] == call, ranked[:, 1], ranked[:, 0])
    share = by_score[1][np.arange(len(scores)), other]
    names = pl.Series(list(classes), dtype=pl.String)
    return pl.select(
        call=names.gather(call),
        secondary_call=pl.when(pl.Series((share >= secondary_share) & (share > 0))).then(
            names.gather(other)
        ),
        entropy=pl.Series(entr(scores).sum(axis=1) / np.log(2)),
        called_by=pl.lit("forest" if forest else "majority"),
    )
