"""`hpc export release`: a bundle of models."""

import zipfile
from pathlib import Path

from hpc_assets.errors import StudyError
from hpc_assets.export.destination import megabytes
from hpc_assets.export.request import Request
from hpc_assets.lake.catalog import ensure_served, published
from hpc_assets.lake.graph import Graph
from hpc_assets.lake.releases import find_release
from hpc_assets.lake.store import Lake
from hpc_assets.pipeline.bundle.archive import MANIFEST
from hpc_assets.pipeline.bundle.exporting import Export
from hpc_assets.pipeline.opening import with_summaries


def export_release(lake: Lake, graph: Graph, request: Request) -> None:
    out = request.out
    if out.is_dir():
        raise StudyError(f"--out is the folder {out}. Name a file, such as {out / 'release.zip'}.")
    if out.exists() and out.stat().st_size and not _is_bundle(out):
        raise StudyError(
            f"{out} exists and is no bundle, so it is left as it is. Name another file."
        )
    ensure_served(lake, graph)
    if not (name := request.release or published(lake).release):
        raise StudyError(f"The lake {lake.root} serves no release. `hpc run` makes one.")
    release = with_summaries(graph.study, find_release(lake, name))
    bundle = Export(lake, graph.study, release)
    bundle.write(out)
    print(f"Wrote release {release.name} to {out} ({megabytes(out)}).")
    for title, items in (("It holds", bundle.holds()), ("It leaves out", bundle.leaves_out())):
        if lines := [f"  {item}" for item in items]:
            print(f"{title}:", *lines, sep="\n")
    print("It has no tile pixels, and no patient or slide ids.")
    print("To score with it, name the file as `release` in study.yaml, in place of `discovery`.")


def _is_bundle(path: Path) -> bool:
    """A workbook is a zip file too."""
    try:
        with zipfile.ZipFile(path) as archive:
            return MANIFEST in archive.namelist()
    except zipfile.BadZipFile:
        return False
