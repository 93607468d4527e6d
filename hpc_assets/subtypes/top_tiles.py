"""The most confident tiles of each class."""

import numpy as np
import polars as pl


def best_of_slide(tiles: pl.DataFrame, count: int) -> pl.DataFrame:
    """Up to `count` tiles of each `subtype`, by falling `confidence`, of which no two overlap."""
    ranked = tiles.sort("confidence", "tile_id", descending=[True, False])
    x, y, size, subtype = (ranked[name].to_numpy() for name in ("x", "y", "size", "subtype"))
    chosen = []
    for name in np.unique(subtype):
        free = np.flatnonzero(subtype == name)
        for _ in range(count):
            if not len(free):
                break
            chosen.append(best := free[0])
            free = free[np.maximum(abs(x[free] - x[best]), abs(y[free] - y[best])) >= size[best]]
    return ranked[chosen]


def best_of_cohort(candidates: pl.DataFrame, count: int) -> pl.DataFrame:
    """No patient gives a second tile of a class before all who have one gave their best."""
    place = pl.int_range(pl.len())
    return (
        candidates.sort("confidence", "slide_id", "tile_id", descending=[True, False, False])
        .sort(place.over("subtype", "patient_id"), maintain_order=True)
        .with_columns(position=place.over("subtype"))
        .filter(pl.col("position") < count)
    )
