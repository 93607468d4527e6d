"""Finding slide files, and identifying them by content."""

import hashlib
import os
from pathlib import Path

from hpc_assets.errors import StudyError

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
# Left by file systems. They hold deleted slides, or only an administrator may read them.
_LITTER = {"#recycle", "$recycle.bin", "desktop.ini", "lost+found", "system volume information"}


def find_slides(folder: Path) -> list[Path]:
    """Every slide below `folder`. Links are followed; hidden files and folders are litter."""

    def refuse(error: OSError) -> None:
        raise StudyError(
            f"Cannot read the slide folder {error.filename}: {error.strerror}. "
            "Check the path in study.yaml, and that the disk is mounted."
        )

    found: list[Path] = []
    visited = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not _is_litter(name))
        paths = (Path(parent, name) for name in names if not _is_litter(name))
        found += (path for path in paths if path.suffix.lower() in SLIDE_SUFFIXES)
    if not found:
        raise StudyError(
            f"The slide folder {folder} holds no slides. "
            "Check the path in study.yaml, and that the disk is mounted."
        )
    return sorted(found)


def stamp(slide: Path) -> list[int]:
    """Changes whenever the content may have. ctime catches a copy that keeps size and mtime."""
    stats = (part.stat() for part in _parts(slide))
    return [value for s in stats for value in (s.st_size, s.st_mtime_ns, s.st_ctime_ns)]


def content_hash(slide: Path) -> str:
    """The file's SHA-256 or, for a slide of several files, the SHA-256 of theirs."""
    hashes = []
    for part in _parts(slide):
        with part.open("rb") as file:
            hashes.append(hashlib.file_digest(file, "sha256").hexdigest())
    return hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()


def _is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def _parts(slide: Path) -> list[Path]:
    if slide.suffix.lower() != ".mrxs":
        return [slide]
    data = (part for part in slide.with_suffix("").glob("*") if not _is_litter(part.name))
    return [slide, *sorted(part for part in data if part.suffix.lower() in (".dat", ".ini"))]
