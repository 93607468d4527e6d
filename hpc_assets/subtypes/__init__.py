"""imCMS: molecular subtypes from tiles, and their statistics."""
