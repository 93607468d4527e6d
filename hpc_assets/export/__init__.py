"""Writing what the lake serves to files for other programs."""
