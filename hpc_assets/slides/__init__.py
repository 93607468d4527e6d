"""Opening, tiling and measuring whole-slide images."""
