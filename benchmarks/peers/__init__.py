"""What users would run otherwise. Some of these import only in the peers' environment."""
