"""`hpc export`."""

import zipfile
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from hpc_assets.cli.options import StudyOption, opened
from hpc_assets.errors import StudyError

commands = typer.Typer()


class Kind(StrEnum):
    release = "release"


@commands.command()
def export(
    kind: Annotated[Kind, typer.Argument(metavar="KIND", help="`release`: a bundle of models.")],
    out: Annotated[Path, typer.Option(metavar="PATH", help="The file to write.")],
    study: StudyOption = None,
    release: Annotated[
        str | None, typer.Option(metavar="NAME", help="By default the one that is served.")
    ] = None,
) -> None:
    """Write a release as a bundle, with which another study can score its slides."""
    {Kind.release: _export_release}[kind](study, out.absolute(), release)


def _export_release(study: Path | None, out: Path, name: str | None) -> None:
    from hpc_assets.lake.catalog import ensure_served, published
    from hpc_assets.lake.releases import find_release
    from hpc_assets.pipeline.bundle.exporting import Export
    from hpc_assets.pipeline.opening import with_summaries

    if out.is_dir():
        raise StudyError(f"--out is the folder {out}. Name a file, such as {out / 'release.zip'}.")
    if out.exists() and out.stat().st_size and not zipfile.is_zipfile(out):
        raise StudyError(
            f"{out} exists and is no bundle, so it is left as it is. Name another file."
        )
    lake, graph = opened(study)
    ensure_served(lake, graph)
    with lake.in_use():
        if not (name := name or published(lake).release):
            raise StudyError(f"The lake {lake.root} serves no release. `hpc run` makes one.")
        release = with_summaries(graph.study, find_release(lake, name))
        bundle = Export(lake, graph.study, release)
        bundle.write(out)
        print(f"Wrote release {release.name} to {out} ({out.stat().st_size / 1e6:,.1f} MB).")
        for title, items in (("It holds", bundle.holds()), ("It leaves out", bundle.leaves_out())):
            if lines := [f"  {item}" for item in items]:
                print(f"{title}:", *lines, sep="\n")
    print("It has no tile pixels, and no patient or slide ids.")
    print("To score with it, name the file as `release` in study.yaml, in place of `discovery`.")
