"""Removing a patient from the whole lake, and keeping them out."""
