"""Finding slide files, and identifying them by content."""

import hashlib
import time
from collections import defaultdict
from pathlib import Path

from hpc_assets.errors import StudyError
from hpc_assets.folders import CHECK_PATH, find_files, is_litter
from hpc_assets.slides import dicom

TIFF_SUFFIXES = {".tif", ".tiff", ".btf", ".tf2", ".tf8", ".qptiff"}
_VENDORS_SUFFIXES = {".svs", ".ndpi", ".scn", ".bif", ".svslide", ".czi", ".mrxs", ".dcm"}
# Listed all the same, so that such a slide is quarantined and not overlooked.
UNSUPPORTED_FORMATS = {
    ".vms": "Hamamatsu VMS",
    ".vmu": "Hamamatsu VMU",
    ".vsi": "Olympus VSI",
    ".isyntax": "Philips iSyntax",
    ".i2syntax": "Philips iSyntax",
    ".kfb": "KFBio",
    ".sdpc": "SDPC",
    ".jp2": "JPEG 2000",
}
SLIDE_SUFFIXES = TIFF_SUFFIXES | _VENDORS_SUFFIXES | set(UNSUPPORTED_FORMATS)


def find_slide_files(folder: Path) -> list[Path]:
    """A DICOM series is still several files."""
    if found := find_files(folder, SLIDE_SUFFIXES, "slide", also=dicom.is_dicom):
        return found
    raise StudyError(f"The slide folder {folder} holds no slides. {CHECK_PATH}")


def find_slides(folder: Path) -> list[Path]:
    """A DICOM series is given as its folder if it has one to itself, or else as its first file."""
    slides: list[Path] = []
    by_folder: dict[Path, list[Path]] = defaultdict(list)
    for file in find_slide_files(folder):
        (by_folder[file.parent] if dicom.is_dicom(file) else slides).append(file)
    shared = {folder, *(slide.parent for slide in slides)} if by_folder else set()
    for parent, files in by_folder.items():
        series = dicom.series_among(files)
        is_alone = len(series) == 1 and parent not in shared
        slides += [parent] if is_alone else [first for first, *_ in series]
    return sorted(slides)


def is_series(slide: Path) -> bool:
    return dicom.is_dicom(slide) or slide.is_dir()


def stamp(slide: Path) -> list[int]:
    """Changes whenever the content may have. ctime catches a copy that keeps size and mtime."""
    return _stamp(_parts(slide))


def file_stamp(file: Path) -> list[int]:
    """For one of `find_slide_files`. It reads no series id."""
    return _stamp([file]) if dicom.is_dicom(file) else stamp(file)


def _stamp(files: list[Path]) -> list[int]:
    stats = (file.stat() for file in files)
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
    if is_series(slide):
        # Archives and viewers name a series' files as they please.
        hashes.sort()
    return hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()


def _parts(slide: Path) -> list[Path]:
    if is_series(slide):
        return dicom.series_of(slide)
    if slide.suffix.lower() != ".mrxs":
        return [slide]
    data = (part for part in slide.with_suffix("").glob("*") if not is_litter(part.name))
    return [slide, *sorted(part for part in data if part.suffix.lower() in (".dat", ".ini"))]
