"""Histomorphological phenotype clusters and survival scores from H&E slides."""
