"""From slides to tiles and their embeddings."""
