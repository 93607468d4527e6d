"""What the viewer paints over a slide: squares in level-0 pixels, each of one class."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from hpc_assets.lake.schema import Table
from hpc_assets.lake.store import read_files
from hpc_assets.pipeline.hpcs.atlas import TILE_HPCS
from hpc_assets.pipeline.images.tiles import TILES
from hpc_assets.pipeline.models.explanation import SHAP_VALUES
from hpc_assets.pipeline.subtypes.tables import SUBTYPE_CLASSES, SUBTYPE_TILES, SUBTYPE_TILING
from hpc_assets.report.figures import colours
from hpc_assets.review.shown import Row, Shown


class Class(NamedTuple):
    name: str
    colour: str


class Layer(NamedTuple):
    caption: str
    classes: list[Class]
    squares: list[tuple[float, float, float, int]]
    """Left, top, side, and the place of its class in `classes`."""


def hpc_layer(shown: Shown, slide: Row, labels: Mapping[int, str]) -> Layer:
    classes = {
        hpc.number: Class(_named(hpc.number, labels), colours.hpc_colour(hpc.number))
        for hpc in shown.hpcs
    }
    caption = "Each tile's HPC. Tissue without a colour was not tiled."
    artefact = {None: Class("Artefact", colours.ARTEFACT)}
    return _layer(caption, _labelled_tiles(shown, slide), "hpc", {**classes, **artefact})


def risk_layer(shown: Shown, slide: Row, labels: Mapping[int, str]) -> Layer:
    values = shown.read(SHAP_VALUES).filter(
        cohort=slide["cohort"], patient_id=slide["patient_id"], model="hpc"
    )
    if values.is_empty():
        return Layer("This patient has no risk score.", [], [])
    reach = float(np.abs(values["shap"].to_numpy()).max()) or 1
    classes = {
        hpc: Class(f"{shap:+.3f}  {_named(hpc, labels)}", _diverging(shap / reach))
        for hpc, shap in values.sort("shap", descending=True)["hpc", "shap"].rows()
    }
    caption = (
        "Each HPC's SHAP value: its part in this patient's log hazard of "
        f"{values['shap'].sum():+.2f}. Orange raises it and blue lowers it. An HPC can raise it by "
        "being scarce, and those that this slide lacks count too."
    )
    return _layer(caption, _labelled_tiles(shown, slide).drop_nulls("hpc"), "hpc", classes)


def subtype_layer(shown: Shown, slide: Row, _: Mapping[int, str]) -> Layer:
    tiles = _of_slide(shown, SUBTYPE_TILES, slide)
    if tiles.is_empty():
        return Layer("This slide has no subtype calls.", [], [])
    names = shown.read(SUBTYPE_CLASSES).sort("position")["subtype"].to_list()
    classes = {name: Class(name, each) for name, each in colours.subtype_colours(names).items()}
    # Tiles overlap, so each paints only the middle that is nearer to it than to any other.
    side = (pl.col("size") * (1 - _overlap(shown, slide))).ceil()
    middles = tiles.with_columns(pl.col("x", "y") + (pl.col("size") - side) / 2, size=side)
    return _layer(
        "The most probable subtype of the tile around each point.", middles, "subtype", classes
    )


def _overlap(shown: Shown, slide: Row) -> float:
    """As the tiles were cut, which study.yaml may no longer say."""
    commit = shown.served.commit(SUBTYPE_TILING, slide["cohort"])
    assert commit
    return float(commit.settings["subtyping.overlap"])


def _labelled_tiles(shown: Shown, slide: Row) -> pl.DataFrame:
    """None until the slide has been labelled, when all would pass for artefacts."""
    stored = shown.served.stored(TILE_HPCS, slide["cohort"])
    tiles = _of_slide(shown, TILES, slide)
    labels = _of_slide(shown, TILE_HPCS, slide).filter(
        pl.col("resolution") == (shown.resolution or 0)
    )
    labelled = tiles.join(labels, on="tile_id", how="left")
    return labelled if stored and slide["slide_id"] in stored.files else labelled.clear()


def _of_slide(shown: Shown, table: Table, slide: Row) -> pl.DataFrame:
    stored = shown.served.stored(table, slide["cohort"])
    file = stored.files.get(slide["slide_id"]) if stored else None
    return read_files([shown.served.lake.root / file]) if file else table.empty()


def _layer(caption: str, tiles: pl.DataFrame, by: str, classes: Mapping[Any, Class]) -> Layer:
    present = set(tiles[by])
    places = {key: at for at, key in enumerate(key for key in classes if key in present)}
    squares = [(x, y, size, places[key]) for x, y, size, key in tiles["x", "y", "size", by].rows()]
    return Layer(caption, [classes[key] for key in places], squares)


def _named(hpc: int, labels: Mapping[int, str]) -> str:
    return f"HPC {hpc}" + (f": {labels[hpc]}" if hpc in labels else "")


def _diverging(value: float) -> str:
    full = colours.channels_of(colours.RED if value > 0 else colours.BLUE)
    return "#" + bytes(np.round(255 + (full - 255) * abs(value)).astype(np.uint8)).hex()
