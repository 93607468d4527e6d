"""Tests of the models and of the HPCs against outcomes and molecular data."""
