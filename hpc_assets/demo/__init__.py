"""A small synthetic study, drawn on the spot."""
