"""Immutable Parquet, atomic commits and the DuckDB catalog."""
