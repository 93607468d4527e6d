"""The slide id within a file name or path, as a manifest may give it."""

from hpc_assets.slides.files import SLIDE_SUFFIXES

# Manifests made for other pipelines name each slide's feature file.
_SUFFIXES = SLIDE_SUFFIXES | {".h5", ".hdf5", ".pt"}


def without_folder(name: str) -> str:
    return name.replace("\\", "/").rpartition("/")[2]


def slide_id_in(name: str) -> str:
    """Only a known suffix is removed, since ids themselves often contain dots."""
    name = without_folder(name)
    stem, dot, suffix = name.rpartition(".")
    return stem if stem and dot + suffix.lower() in _SUFFIXES else name
