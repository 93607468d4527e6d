"""Readers for the user's tables, and the matching of slides to patients."""
