"""People's answers as tables."""
