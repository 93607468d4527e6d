"""The lake's tables as `Results`, and figures that are drawn once for each content."""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache, partial
from pathlib import Path

import polars as pl

from hpc_assets.lake.commit import Commit, Stored
from hpc_assets.lake.files import digest, write_atomically
from hpc_assets.lake.packs import Pack
from hpc_assets.lake.schema import Table
from hpc_assets.lake.store import Lake
from hpc_assets.report.results import Drawing, Notes, Rendered, Results
from hpc_assets.slides.stain import Pixels
from hpc_assets.study.model import Study

LOOK_VERSION = 4
"""Raise this when the same tables come to give other figures, or another report."""


def results_of(
    study: Study,
    lake: Lake,
    parts: Mapping[Table, Sequence[Stored]],
    commits: Sequence[Commit] = (),
) -> Results:
    by_name = {table.name: table for table in parts}

    @cache
    def read(name: str) -> pl.DataFrame:
        return lake.read(by_name[name], parts[by_name[name]])

    notes = [Notes(*commit.address, commit.facts, commit.problems) for commit in commits]
    return Results(study, read, partial(_tiles, lake.root), notes)


def render(lake: Lake, drawing: Drawing) -> Rendered:
    draw = drawing.draw
    arguments = [*map(_content, draw.args), {k: _content(v) for k, v in draw.keywords.items()}]
    key = digest(LOOK_VERSION, draw.func.__module__, draw.func.__name__, arguments)
    files = Rendered(*(lake.root / "documents" / f"{key}.{kind}" for kind in Rendered._fields))
    if not all(file.exists() for file in files):
        from hpc_assets.report.figures.saving import as_png_and_svg

        for file, content in zip(files, as_png_and_svg(draw), strict=True):
            write_atomically(file, content)
    return files


def _content(argument: object) -> object:
    if isinstance(argument, pl.DataFrame):
        return [argument.columns, argument.rows()]
    # The frames name each tile by its content.
    return None if callable(argument) else argument


def _tiles(root: Path, rows: pl.DataFrame) -> list[Pixels]:
    tiles = []
    for key, tile_id in rows["pack", "tile_id"].rows():
        index = _index(pack := Pack(root, key))
        tiles.append(pack.read(*index.row(index["tile_id"].search_sorted(tile_id))[1:]))
    return tiles


@lru_cache(2048)
def _index(pack: Pack) -> pl.DataFrame:
    return pack.index().select("tile_id", "offset", "length")
