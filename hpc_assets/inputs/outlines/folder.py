"""Finding outline files, and the slide that each is named after."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from hpc_assets.errors import StudyError
from hpc_assets.folders import CHECK_PATH, find_files, printable
from hpc_assets.inputs.barcodes import parse_barcode
from hpc_assets.inputs.ids import Ids
from hpc_assets.inputs.outlines.shapes import BadOutlineError
from hpc_assets.inputs.slide_names import slide_id_in

SUFFIXES = (".geojson", ".json", ".xml", ".annotations")
MAX_BYTES = 100_000_000


@dataclass(frozen=True)
class OutlineFiles:
    by_slide: dict[str, list[Path]]
    strays: list[Path]
    """Files that are named after no slide."""


def find_outline_files(folder: Path) -> list[Path]:
    if found := find_files(folder, SUFFIXES, "outline"):
        return found
    raise StudyError(
        f"The outline folder {folder} holds no {', '.join(SUFFIXES)} file. {CHECK_PATH}"
    )


def match_outline_files(folder: Path, slide_ids: Collection[str]) -> OutlineFiles:
    ids = Ids(slide_ids)
    # The GDC adds a UUID to each slide's barcode, and people leave it out.
    by_barcode = defaultdict(list)
    for slide in filter(parse_barcode, slide_ids):
        by_barcode[slide.partition(".")[0].upper()].append(slide)
    by_slide, strays = defaultdict(list), []
    for path in find_outline_files(folder):
        stem = printable(path.stem)
        name = slide_id_in(stem)
        alike = by_barcode.get(name.upper(), [])
        if found := ids.find(stem) or ids.find(name) or (len(alike) == 1 and alike[0]):
            by_slide[found].append(path)
        else:
            strays.append(path)
    return OutlineFiles(dict(by_slide), strays)


def read_outline_file(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise BadOutlineError(
                f"It holds over {MAX_BYTES:,} bytes, the limit for an outline file. "
                "Export the annotations alone, without cells or other detections."
            )
        return path.read_bytes()
    except OSError as error:
        raise BadOutlineError(
            f"It cannot be read: {error.strerror}. Check its link, its rights and its disk."
        ) from error
