"""Each set's enrichment score and leading edge, by gseapy's prerank, as in the paper."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hpc_assets.biology.running_sum import LEAST_WEIGHT, falling_order

_SETS_PER_CALL = 200
"""gseapy returns each set's whole running sum, as a list of Python floats."""


def prerank(
    scores: NDArray[np.float32], symbols: Sequence[str], sets: Mapping[str, NDArray[np.intp]]
) -> pl.DataFrame:
    """A row for each set, in the order given. Tied genes stay in the order given."""
    rows = [
        (name, size, es, ";".join(symbols[gene] for gene in leading))
        for name, size, es, leading in _by_gseapy(scores, sets)
    ]
    schema = {"gene_set": pl.String, "n_genes": pl.Int32, "es": pl.Float64}
    return pl.DataFrame(rows, schema | {"leading_edge": pl.String}, orient="row")


def _by_gseapy(
    scores: NDArray[np.float32], sets: Mapping[str, NDArray[np.intp]]
) -> Iterator[tuple[str, int, float, list[int]]]:
    # These take a second to import, which only this analysis should pay.
    import gseapy
    import pandas as pd

    order, names = falling_order(scores), list(sets)
    # gseapy guesses at the case and kind of gene names, so it gets plain ones.
    aliases = np.array([f"G{gene}" for gene in range(len(scores))], dtype=object)
    for start in range(0, len(names), _SETS_PER_CALL):
        batch = names[start : start + _SETS_PER_CALL]
        results = gseapy.prerank(
            pd.Series(_strictly_falling(scores[order]), index=aliases[order]),
            {name: aliases[sets[name]].tolist() for name in batch},
            min_size=1,
            max_size=len(scores),
            # The fewest for which gseapy reports a leading edge. The null is in gene_null.py.
            permutation_num=1,
            ascending=None,
            outdir=None,
            threads=1,
        ).results
        for name in batch:
            row = results[name]
            leading = [int(alias[1:]) for alias in row["lead_genes"].split(";") if alias]
            yield name, len(row["hits"]), row["es"], leading


def _strictly_falling(ordered: NDArray[np.float32]) -> NDArray[np.float64]:
    """Parts ties in the last few bits, because gseapy writes a warning to stderr for any tie."""
    scores = np.where(ordered == 0, LEAST_WEIGHT, ordered.astype(np.float64))
    nudges = np.abs(scores) * np.arange(len(scores)) * 2.0**-50
    return np.asarray(scores - nudges, dtype=np.float64)
