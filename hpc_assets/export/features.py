"""`hpc export features`: a file for each slide, in TRIDENT's layout."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl
from numpy.typing import NDArray

from hpc_assets.errors import StudyError
from hpc_assets.export.destination import explaining, refuse_protected
from hpc_assets.export.request import Request
from hpc_assets.export.served import Served, Slide
from hpc_assets.folders import find_files, is_litter
from hpc_assets.inputs.feature_files import FEATURE_SUFFIXES, MPP_AT_1X
from hpc_assets.lake.files import digest
from hpc_assets.lake.graph import Graph
from hpc_assets.lake.packs import Pack
from hpc_assets.lake.store import Lake
from hpc_assets.pipeline.images.embeddings import EMBEDDINGS, SLIDE_FEATURES
from hpc_assets.pipeline.images.tiles import TILES
from hpc_assets.progress import progress

_VERSION = 1
_KEY = "hpc_assets_key"
"""The attribute that marks a file as an export, and tells whether it is out of date."""


class _Source(NamedTuple):
    slide: Slide
    encoder: str
    tile_px: int | None
    """As the encoder saw it. Imported features do not say."""
    pack: Pack | None
    """Of wide features. Without it, the embeddings are written."""
    key: str


def export_features(lake: Lake, graph: Graph, request: Request) -> None:
    out, served = request.out, Served(lake, graph)
    if out.exists() and not out.is_dir():
        raise StudyError(f"--out is the file {out}. Name a folder, to hold one for each cohort.")
    slides = served.slides(request.cohort)
    folders = [out / cohort for cohort in served.cohorts(request.cohort)]
    for folder in folders:
        refuse_protected(folder, graph.study)
    sources = _sources(served, out)
    with lake.lock("export"), explaining(out):
        stale = _stale_files(out, folders, sources)
        wanted = [_file_of(slide, out) for slide in slides]
        due = {path: sources[path] for path in wanted if path in stale or not path.exists()}
        _replace(served, out, stale, due)
    print(f"{out} has the features of {len(slides):,} slides from '{served.encoder}'.")
    removed = len(stale - due.keys())
    print(f"Written: {len(due):,}. Up to date: {len(slides) - len(due):,}. Removed: {removed:,}.")
    served.print_left_out(request.cohort, slides)


def _file_of(slide: Slide, out: Path) -> Path:
    return out / slide.cohort / f"{slide.slide_id}.h5"


def _sources(served: Served, out: Path) -> dict[Path, _Source]:
    """Of every cohort, since those that were not asked for may be in the folder already."""
    packs = {
        (cohort, slide_id): Pack(served.lake.root, key)
        for cohort in served.study.cohorts
        for slide_id, key in served.read(SLIDE_FEATURES, cohort)["slide_id", "pack"].rows()
    }
    sources = {}
    for slide in served.slides(None):
        pack, tiling = packs.get(slide[:2]), served.commit(TILES, slide.cohort)
        is_cut_here = tiling and not served.study.cohorts[slide.cohort].features
        tile_px = tiling.settings["tiling.tile_px"] if tiling and is_cut_here else None
        content = pack.key if pack else Lake.shard_key(served.shard(EMBEDDINGS, slide))
        key = digest(_VERSION, served.encoder, slide.mpp, content)
        sources[_file_of(slide, out)] = _Source(slide, served.encoder, tile_px, pack, key)
    return sources


def _stale_files(out: Path, folders: list[Path], sources: Mapping[Path, _Source]) -> set[Path]:
    """Those of an earlier export that must go. Refuses what would have to stay mixed in."""
    within = {p for f in folders if f.exists() for p in find_files(f, FEATURE_SUFFIXES, "export")}
    beside = {path for path in out.glob("*/*.h5") if not is_litter(path.parent.name)}
    stale, paths = set(), sorted(within | beside)
    for path in progress(paths, len(paths), "Checking the earlier export"):
        key = _key_of(path)
        if path in within and not (key and path.parent in folders):
            raise StudyError(
                f"{path} is not from `hpc export features`, so it is left as it is, and nothing "
                "was written. Move it, or name another folder."
            )
        if key and not (path in sources and sources[path].key == key):
            if path not in within:
                raise StudyError(
                    f"{path.parent} is an earlier export that does not match what the lake serves, "
                    "and is not among the cohorts to write. Export that cohort too, delete its "
                    "folder, or name another."
                )
            stale.add(path)
    return stale


def _key_of(path: Path) -> str | None:
    import h5py

    try:
        with h5py.File(path, "r", locking=False) as file:
            return str(file.attrs[_KEY])
    except (OSError, KeyError):
        return None


def _replace(served: Served, out: Path, stale: set[Path], due: Mapping[Path, _Source]) -> None:
    """All new files are whole before an old one goes, and the two are never there together."""
    staging = out / ".hpc-export.partial"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        for path, source in progress(due.items(), len(due), "Writing slides"):
            _write(staging / path.relative_to(out), source, *_read(served, source))
        for path in stale:
            path.unlink()
        for path in due:
            path.parent.mkdir(exist_ok=True)
            shutil.move(staging / path.relative_to(out), path)
    finally:
        shutil.rmtree(staging)


def _read(served: Served, source: _Source) -> tuple[pl.DataFrame, NDArray[Any]]:
    if source.pack:
        return source.pack.index(), source.pack.features()
    return served.embedded_tiles(source.slide)


def _write(path: Path, source: _Source, tiles: pl.DataFrame, features: NDArray[Any]) -> None:
    import h5py

    slide, size = source.slide, tiles["size"][0]
    power, tile_px = MPP_AT_1X / slide.mpp, source.tile_px or size
    path.parent.mkdir(exist_ok=True)
    with path.open("x+b") as raw:
        with h5py.File(raw, "w") as file:
            file.attrs[_KEY] = source.key
            file["features"] = features
            file["features"].attrs.update(encoder=source.encoder, name=slide.slide_id)
            file["coords"] = tiles.select("x", "y").cast(pl.Int64).to_numpy()
            file["coords"].attrs.update(
                name=slide.slide_id,
                patch_size=tile_px,
                patch_size_level0=size,
                level0_magnification=power,
                target_magnification=power * tile_px / size,
                # Dividing twice can change a float's last digit.
                level0_mpp=slide.mpp,
            )
        raw.flush()
        os.fsync(raw.fileno())
