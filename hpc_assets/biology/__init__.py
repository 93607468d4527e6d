"""Immune correlations and gene set enrichment of HPCs."""
