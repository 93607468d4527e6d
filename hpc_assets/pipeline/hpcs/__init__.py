"""From embeddings to clean tiles, HPCs and compositions."""
