"""The space in which artefacts are clustered, and the first decision on each cluster."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

# A tile this soft, or this inked, lies as far from its clean twin as from an unrelated tile.
_FAR_SOFTNESS = 0.4
_FAR_PEN = 0.2
_FARTHEST = 2
FAULTS = ("blur", "pen", "background")


@dataclass(frozen=True)
class ArtefactSpace:
    """z, with blur and pen as two more dimensions.

    Stain normalisation hides both from the encoder, and training teaches it to overlook the rest.
    In z alone, many blurred tiles lie among the sharp ones of their tissue.
    """

    median_blur: float
    spread: float
    """Root mean square distance between two tiles in z."""

    @classmethod
    def of(cls, z: NDArray[np.float32], scores: pl.DataFrame) -> "ArtefactSpace":
        spread = np.sqrt(2 * z.var(axis=0, dtype=np.float64).sum())
        return cls(float(np.median(scores["blur"])), float(spread))

    def softness(self) -> pl.Expr:
        """0 for the median tile and 1 for a flat one. Sharp tissue's blur varies with scale."""
        return (pl.col("blur") - self.median_blur) / max(1 - self.median_blur, 1e-6)

    def __call__(self, z: NDArray[np.float32], scores: pl.DataFrame) -> NDArray[np.float32]:
        faults = scores.select(self.softness() / _FAR_SOFTNESS, pl.col("pen") / _FAR_PEN)
        return np.hstack([z, self.spread * faults.to_numpy().clip(0, _FARTHEST)], dtype=np.float32)


def score_clusters(
    tiles: pl.DataFrame, softness: float, pen: float, background: float
) -> pl.DataFrame:
    """For each `cluster`, its tiles' median scores, and the share of them past any limit.

    `fault` is the limit that most of them pass, in clusters where at least half pass one.
    """
    is_past = {
        "blur": pl.col("softness") > softness,
        "pen": pl.col("pen") > pen,
        "background": pl.col("background") > background,
    }
    commonest = pl.concat_list(test.sum() for test in is_past.values()).list.arg_max().first()
    return (
        tiles.group_by("cluster")
        .agg(
            pl.col(FAULTS).median(),
            n_tiles=pl.len(),
            faulty_share=pl.any_horizontal(is_past.values()).mean(),
            fault=commonest,
        )
        .with_columns(
            fault=pl.when(pl.col("faulty_share") >= 0.5).then(
                pl.col("fault").replace_strict(dict(enumerate(is_past)))
            )
        )
        .sort("cluster")
    )
