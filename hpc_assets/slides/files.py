"""Finding slide files, and identifying them by content."""

import hashlib
import time
from pathlib import Path

from hpc_assets.errors import StudyError
from hpc_assets.folders import CHECK_PATH, find_files, is_litter

READABLE_SUFFIXES = {".svs", ".tif", ".tiff", ".ndpi", ".scn", ".bif", ".svslide", ".czi", ".mrxs"}
# Listed all the same, so that such a slide is quarantined and not overlooked.
UNSUPPORTED_FORMATS = {
    ".dcm": "DICOM",
    ".vms": "Hamamatsu VMS",
    ".vmu": "Hamamatsu VMU",
    ".vsi": "Olympus VSI",
    ".isyntax": "Philips iSyntax",
    ".i2syntax": "Philips iSyntax",
    ".kfb": "KFBio",
    ".sdpc": "SDPC",
    ".jp2": "JPEG 2000",
}
SLIDE_SUFFIXES = READABLE_SUFFIXES | {".btf", ".tf8", ".qptiff"} | set(UNSUPPORTED_FORMATS)


def find_slides(folder: Path) -> list[Path]:
    if found := find_files(folder, SLIDE_SUFFIXES, "slide"):
        return found
    raise StudyError(f"The slide folder {folder} holds no slides. {CHECK_PATH}")


def stamp(slide: Path) -> list[int]:
    """Changes whenever the content may have. ctime catches a copy that keeps size and mtime."""
    stats = (part.stat() for part in _parts(slide))
    return [value for s in stats for value in (s.st_size, s.st_mtime_ns, s.st_ctime_ns)]


def is_settled(stamp: list[int], seconds: float) -> bool:
    """By ctime, which every write moves, and which a copying tool cannot set back."""
    return not seconds or time.time_ns() - max(stamp[2::3]) >= seconds * 1e9


def content_hash(slide: Path) -> str:
    """The file's SHA-256 or, for a slide of several files, the SHA-256 of theirs."""
    hashes = []
    for part in _parts(slide):
        with part.open("rb") as file:
            hashes.append(hashlib.file_digest(file, "sha256").hexdigest())
    return hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()


def _parts(slide: Path) -> list[Path]:
    if slide.suffix.lower() != ".mrxs":
        return [slide]
    data = (part for part in slide.with_suffix("").glob("*") if not is_litter(part.name))
    return [slide, *sorted(part for part in data if part.suffix.lower() in (".dat", ".ini"))]
