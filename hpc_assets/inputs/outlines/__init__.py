"""Tumour outlines, from the files of QuPath, ASAP, Aperio ImageScope and HALO."""
