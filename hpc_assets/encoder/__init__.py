"""Barlow Twins. Imports only torch and numpy, so it runs on a bare GPU host."""
