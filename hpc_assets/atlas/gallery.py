"""Example tiles of each cluster, from as many patients as have any."""

from collections.abc import Iterable

import numpy as np
import polars as pl


def pick_tiles(
    by_patient: Iterable[pl.DataFrame], group: str, count: int, seed: int
) -> pl.DataFrame:
    """At most `count` rows for each value of `group`, numbered in `position`.

    No patient gives a second tile before all have given one. A patient's draw follows from their
    slides' `pack` keys alone, so a new patient changes at most the few tiles that theirs replace.
    """
    kept: list[pl.DataFrame] = []
    for tiles in by_patient:
        if tiles.is_empty():
            continue
        tiles = tiles.sort("pack", "tile_id")
        luck = np.random.default_rng([seed, int(tiles["pack"][0], 16)]).random(tiles.height)
        drawn = tiles.with_columns(luck=luck).with_columns(turn=pl.col("luck").rank().over(group))
        ranked = pl.concat([*kept, drawn]).sort("turn", "luck")
        kept = [ranked.filter(pl.int_range(pl.len()).over(group) < count)]
    if not kept:
        return pl.DataFrame()
    return kept[0].drop("turn", "luck").with_columns(position=pl.int_range(pl.len()).over(group))
