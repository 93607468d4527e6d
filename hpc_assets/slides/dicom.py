"""Which DICOM files form a slide. OpenSlide joins those of one folder that share a series id."""

import os
import re
from collections import defaultdict
from functools import lru_cache
from pathlib import Path

from hpc_assets.folders import is_litter

_SERIES_ID = 0x0020_000E
# DICOM media give their files no suffix, and archives name them by their dotted ids.
_MAY_BE_DICOM = re.compile(r"(\.\d+|\.dicom)?")


def is_dicom(path: Path) -> bool:
    if not _MAY_BE_DICOM.fullmatch(suffix := path.suffix.lower()):
        return suffix == ".dcm"
    try:
        if path.name.upper() == "DICOMDIR" or not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(132)[128:] == b"DICM"
    except OSError:
        return False


def files_in(folder: Path) -> list[Path]:
    files = (folder / name for name in sorted(os.listdir(folder)) if not is_litter(name))
    return [file for file in files if is_dicom(file) and not file.is_dir()]


def series_among(files: list[Path]) -> list[list[Path]]:
    """A file without a series id is a damaged part of the only series, or else stands alone."""
    by_id = defaultdict(list)
    for file in files:
        by_id[series_id(file)].append(file)
    damaged = by_id.pop(None, [])
    return [files] if len(by_id) <= 1 else [*by_id.values(), *([file] for file in damaged)]


def series_of(slide: Path) -> list[Path]:
    """The files of a series, from its own folder or from one of them."""
    if slide.is_dir():
        return files_in(slide) or [slide]
    return next((each for each in series_among(files_in(slide.parent)) if slide in each), [slide])


def series_id(file: Path) -> bytes | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return _read_series_id(file, status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=500_000)
def _read_series_id(file: Path, *_stamp: int) -> bytes | None:
    from pydicom.filereader import read_partial

    try:
        with file.open("rb") as stream:
            start = read_partial(stream, stop_when=lambda tag, *_: tag > _SERIES_ID)
        return bytes(start.get_item(_SERIES_ID).value).rstrip(b"\0 ") or None
    except Exception:  # A damaged file can fail the parser in any way.
        return None
