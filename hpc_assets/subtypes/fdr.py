"""False discovery rates for a column of p-values."""

import polars as pl


def q_values(p: pl.Series) -> pl.Series:
    """Benjamini and Hochberg's. A null was not tested, and does not count."""
    q = p.cast(pl.Float64).clone()
    if not p.count():
        return q
    from scipy.stats import false_discovery_control

    return q.scatter(p.is_not_null().arg_true(), false_discovery_control(p.drop_nulls().to_numpy()))
