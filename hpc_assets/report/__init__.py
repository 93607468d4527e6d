"""Figures and the study report, drawn from tables. Nothing here knows how they are stored."""
