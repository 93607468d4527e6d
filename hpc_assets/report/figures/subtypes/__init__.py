"""Figures of the subtype calls."""
