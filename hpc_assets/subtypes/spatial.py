"""Whether tiles of one class lie together more than chance would have them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpc_assets.subtypes.accuracy import Codes

_CELLS_PER_BLOCK = 1_000_000


class JoinCount(NamedTuple):
    n_tiles: int
    n_pairs: int
    same_share: float | None
    expected_share: float | None
    p: float | None
    """None without neighbours, or when all tiles are of one class: no layout is then unusual."""


def join_count_test(
    rows: Codes,
    columns: Codes,
    labels: Codes,
    *,
    stride: int,
    permutations: int,
    random: np.random.Generator,
) -> JoinCount:
    """One-sided, on every `stride`-th row and column. Tiles that share pixels agree anyway."""
    kept = np.flatnonzero((rows % stride == 0) & (columns % stride == 0))
    kept = kept[np.lexsort((columns[kept], rows[kept]))]
    first, second = _neighbours(rows[kept] // stride, columns[kept] // stride)
    tiles, pairs = len(kept), len(first)
    if not pairs:
        return JoinCount(tiles, 0, None, None, None)
    _, codes, counts = np.unique(labels[kept], return_inverse=True, return_counts=True)
    same = int((codes[first] == codes[second]).sum())
    expected = float((counts * (counts - 1)).sum() / (tiles * (tiles - 1)))
    if len(counts) == 1:
        return JoinCount(tiles, pairs, 1.0, expected, None)
    as_high, block = 0, max(_CELLS_PER_BLOCK // tiles, 1)
    for done in range(0, permutations, block):
        copies = np.broadcast_to(codes, (min(block, permutations - done), tiles))
        # With tiles in rows, each look-up below copies a run of bytes.
        shuffled = np.ascontiguousarray(random.permuted(copies, axis=1).T, np.uint8)
        as_high += int(((shuffled[first] == shuffled[second]).sum(axis=0) >= same).sum())
    return JoinCount(tiles, pairs, same / pairs, expected, (1 + as_high) / (1 + permutations))


def _neighbours(rows: Codes, columns: Codes) -> tuple[Codes, Codes]:
    """Each pair of tiles that share an edge, once. The tiles are in order, row by row."""
    width = int(columns.max(initial=0)) + 2
    places: NDArray[np.int64] = rows.astype(np.int64) * width + columns
    wanted = np.concatenate([places + 1, places + width])
    found = np.flatnonzero(np.isin(wanted, places))
    return found % max(len(places), 1), np.searchsorted(places, wanted[found])
