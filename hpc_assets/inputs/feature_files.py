"""Tile features in the HDF5 files of TRIDENT, CLAM and STAMP."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpc_assets.errors import StudyError
from hpc_assets.folders import CHECK_PATH, find_files
from hpc_assets.inputs.feature_kind import FeatureKind
from hpc_assets.slides.header import BadSlideError
from hpc_assets.study.features import FeatureSource

FEATURE_SUFFIXES = {".h5", ".hdf5"}
MAX_TILES = 1_000_000
MAX_WIDTH = 8192
MPP_AT_1X = 10
"""The nominal pixel size behind TRIDENT's magnifications."""

_VALUES_AT_ONCE = 2**23
_AGAIN = "Extract its features again."


@dataclass(frozen=True)
class FeatureHeader:
    """What a file says of itself. None stands for what it does not say."""

    tool: Literal["TRIDENT", "CLAM", "STAMP"]
    n_tiles: int
    width: int
    encoder: str | None = None
    tile_px: float | None = None
    """In level-0 pixels."""
    tile_um: float | None = None
    mpp: float | None = None
    step_px: float | None = None
    """The usual distance between neighbouring tiles, where the size has to be stated."""


class Scale(NamedTuple):
    mpp: float
    tile_px: int
    kind: FeatureKind


def find_feature_files(folder: Path) -> list[Path]:
    if found := find_files(folder, FEATURE_SUFFIXES, "feature"):
        return found
    if find_files(folder, {".pt"}, "feature"):
        raise StudyError(
            f"The feature folder {folder} holds only .pt files, which have no tile positions. "
            "Name the folder h5_files, which CLAM writes beside pt_files."
        )
    raise StudyError(f"The feature folder {folder} holds no .h5 files. {CHECK_PATH}")


def read_feature_header(path: Path) -> FeatureHeader:
    with _opened(path) as (features, coords):
        n_tiles, width = features.shape if len(features) else (0, 0)
        if features.name == "/feats":
            return _stamp_header(features.file.attrs, n_tiles, width)
        encoder = _text(features.attrs, "encoder")
        if tile_px := _number(coords.attrs, "patch_size_level0"):
            power = _number(coords.attrs, "level0_magnification")
            # Our own exports give it exactly.
            mpp = _number(coords.attrs, "level0_mpp") or (power and MPP_AT_1X / power)
            return FeatureHeader("TRIDENT", n_tiles, width, encoder, tile_px, mpp=mpp)
        return FeatureHeader("CLAM", n_tiles, width, encoder, step_px=_usual_step(coords[:10_000]))


def scale_of(header: FeatureHeader, source: FeatureSource, stated_mpp: float | None) -> Scale:
    """The user's pixel size and encoder take the place of the file's. Its tile size stands."""
    mpp, encoder = stated_mpp or source.mpp or header.mpp, source.encoder or header.encoder
    tile_px, tile_um = header.tile_px, header.tile_um
    if not (tile_px or tile_um):
        tile_px, tile_um = source.tile_px, source.tile_um
    size = tile_px or (tile_um and mpp and tile_um / mpp)
    stated = {
        "features.encoder": encoder,
        "features.tile_px": tile_px or tile_um,
        "features.mpp (or `mpp` in the manifest)": mpp,
    }
    if not (encoder and mpp and size):
        lacking = " and ".join(key for key, value in stated.items() if not value)
        raise BadSlideError(
            f"This {header.tool} file says too little of itself. State the cohort's {lacking}."
        )
    if header.step_px and header.step_px > 1.1 * size:
        raise BadSlideError(
            f"Its tiles lie {header.step_px:g} level-0 px apart, but are stated to be {size:.0f} "
            "px wide. Correct features.tile_px or, if the scans differ in pixel size, give "
            "features.tile_um and each slide's `mpp` in the manifest."
        )
    # TRIDENT cuts by nominal magnification, so a scanner's true pixel size makes no other scale.
    nominal = header.mpp if header.tile_px and header.mpp and 0.8 < header.mpp / mpp < 1.25 else mpp
    return Scale(mpp, round(size), FeatureKind(encoder, header.width, size * nominal))


def read_positions(path: Path, mpp: float) -> NDArray[np.int64]:
    """Each tile's left and top, in level-0 pixels."""
    with _opened(path) as (features, coords):
        positions = coords[()].astype(np.float64).reshape(-1, 2)
        positions /= mpp if features.name == "/feats" else 1
    if not (np.abs(positions) < 2**31).all():
        raise BadSlideError(f"Some tile positions are missing, or far off any slide. {_AGAIN}")
    if (repeats := len(positions) - len(np.unique(positions, axis=0))) > 0:
        raise BadSlideError(
            f"{repeats:,} tiles repeat another's position, as when an extraction was restarted or "
            f"augmented, and would count twice. {_AGAIN}"
        )
    return np.asarray(positions.round(), np.int64)


def read_feature_blocks(path: Path) -> Iterator[NDArray[Any]]:
    """Half-precision features stay so, and all others become float32."""
    with _opened(path) as (features, _):
        dtype = np.float16 if features.dtype.itemsize == 2 else np.float32
        step = _VALUES_AT_ONCE // features.shape[1]
        for start in range(0, len(features), step):
            block = features.astype(dtype)[start : start + step]
            if not (is_finite := np.isfinite(block).all(axis=1)).all():
                row = start + int(is_finite.argmin())
                raise BadSlideError(f"Row {row:,} has a missing or infinite feature. {_AGAIN}")
            yield block


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    """The datasets of features and of positions."""
    import h5py

    try:
        # Network file systems often have no locks, and a change is found by the file's stamp.
        with h5py.File(path, "r", locking=False) as file:
            yield _datasets(file)
    except (OSError, KeyError) as error:
        raise BadSlideError(
            f"It cannot be read as HDF5 ({error}). If it is cut short, copy it again."
        ) from error


def _datasets(file: Any) -> tuple[Any, Any]:
    features, coords = _own(file, "features") or _own(file, "feats"), _own(file, "coords")
    if not (features and coords):
        raise BadSlideError(
            f"It holds {', '.join(list(file)[:5]) or 'nothing'}, and not both `coords` and "
            "`features` or `feats`. Name the folder of one encoder's tile features."
        )
    if features.shape[:1] == (0,):
        return features, coords
    if features.ndim != 2 or coords.shape != (len(features), 2) or not features.shape[1]:
        raise BadSlideError(
            f"Its features have the shape {features.shape} and its positions {coords.shape}, "
            "which is not a row of each for every tile. Name the folder of tile features."
        )
    if features.dtype.kind != "f" or coords.dtype.kind not in "iuf":
        raise BadSlideError(
            f"Its features are {features.dtype}, at {coords.dtype} positions. {_AGAIN}"
        )
    if len(features) > MAX_TILES or features.shape[1] > MAX_WIDTH:
        raise BadSlideError(
            f"{len(features):,} tiles of {features.shape[1]:,} features are past the limit of "
            f"{MAX_TILES:,} of {MAX_WIDTH:,}. Split the slide, or use a narrower encoder."
        )
    return features, coords


def _own(file: Any, name: str) -> Any:
    """A dataset that lies in other files would escape the hash that names the slide."""
    import h5py

    is_here = isinstance(file.get(name, getlink=True), h5py.HardLink)
    if not (is_here and isinstance(dataset := file[name], h5py.Dataset)):
        return None
    return None if dataset.is_virtual or dataset.external or not dataset.shape else dataset


def _stamp_header(attributes: Any, n_tiles: int, width: int) -> FeatureHeader:
    tile_um = _number(attributes, "tile_size_um") or _number(attributes, "tile_size")
    if _text(attributes, "unit") != "um" or not tile_um:
        raise BadSlideError(
            "It does not give its positions and tile size in micrometres, as STAMP does from "
            f"version 2. {_AGAIN}"
        )
    # The file does not know level 0, so until the user states it, its tiles' pixels stand in.
    mpp = tile_um / (_number(attributes, "tile_size_px") or tile_um)
    encoder = _text(attributes, "extractor")
    return FeatureHeader("STAMP", n_tiles, width, encoder, tile_um=tile_um, mpp=mpp)


def _usual_step(positions: NDArray[Any]) -> float | None:
    """That of most consecutive tiles. A random sample of tiles has none."""
    moves = np.abs(np.diff(positions.reshape(-1, 2).astype(np.float64), axis=0))
    steps, counts = np.unique(moves.max(axis=1)[moves.min(axis=1) == 0], return_counts=True)
    return float(steps[counts.argmax()]) if counts.max(initial=0) > max(4, len(moves) / 2) else None


def _text(attributes: Any, name: str) -> str | None:
    value = attributes.get(name)
    return (value.decode() if isinstance(value, bytes) else str(value))[:200] if value else None


def _number(attributes: Any, name: str) -> float | None:
    value = attributes.get(name)
    return float(value) if isinstance(value, np.number) and 0 < float(value) < np.inf else None
