"""GSEA against permuted genes, by gseapy's prerank, as in the paper."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hpc_assets.biology.running_sum import LEAST_WEIGHT, falling_order

_STATISTICS = {"es": "es", "nes": "nes", "p": "pval", "q": "fdr"}
_GSEA_PERMUTATIONS = 1000
_MOST_PERMUTED_GENES = 50_000_000


def affordable_permutations(permutations: int, n_genes: int) -> int:
    """gseapy holds all its permutations at once, at about 42 bytes a gene. This allows 2 GB."""
    return min(permutations, max(_MOST_PERMUTED_GENES // n_genes, _GSEA_PERMUTATIONS))


def prerank(
    scores: NDArray[np.float32],
    symbols: Sequence[str],
    sets: Mapping[str, NDArray[np.intp]],
    permutations: int,
    seed: int,
) -> pl.DataFrame:
    """A row for each set, in the order given. Tied genes stay in the order given."""
    # These take a second to import, which only this analysis should pay.
    import gseapy
    import pandas as pd

    order = falling_order(scores)
    # gseapy guesses at the case and kind of gene names, so it gets plain ones.
    aliases = np.array([f"G{gene}" for gene in range(len(scores))], dtype=object)
    results = gseapy.prerank(
        pd.Series(_strictly_falling(scores[order]), index=aliases[order]),
        {name: aliases[members].tolist() for name, members in sets.items()},
        min_size=1,
        max_size=len(scores),
        permutation_num=permutations,
        ascending=None,
        outdir=None,
        threads=1,
        seed=seed,
    ).results
    rows = [results[name] for name in sets]
    return pl.DataFrame(
        {
            "gene_set": list(sets),
            "n_genes": np.array([len(row["hits"]) for row in rows], np.int32),
            **{
                ours: np.array([row[theirs] for row in rows], np.float64)
                for ours, theirs in _STATISTICS.items()
            },
            "leading_edge": [
                ";".join(symbols[int(alias[1:])] for alias in row["lead_genes"].split(";") if alias)
                for row in rows
            ],
        }
    ).with_columns(pl.when(pl.col(name).is_finite()).then(name) for name in _STATISTICS)


def _strictly_falling(ordered: NDArray[np.float32]) -> NDArray[np.float64]:
    """Parts ties in the last few bits, because gseapy writes a warning to stderr for any tie."""
    scores = np.where(ordered == 0, LEAST_WEIGHT, ordered.astype(np.float64))
    nudges = np.abs(scores) * np.arange(len(scores)) * 2.0**-50
    return np.asarray(scores - nudges, dtype=np.float64)
