"""Stored tiles, and the slide viewer."""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import polars as pl
from flask import Blueprint, Response, abort, render_template, request

from hpc_assets.assessment.answers import Description
from hpc_assets.assessment.pooling import labels_of
from hpc_assets.lake.packs import Pack
from hpc_assets.lake.store import Lake
from hpc_assets.pipeline.inputs.slide_files import hash_of
from hpc_assets.review.layers import hpc_layer, risk_layer, subtype_layer
from hpc_assets.review.shown import Row, Tile
from hpc_assets.review.visit import visit
from hpc_assets.slides.deep_zoom import OVERLAP_PX, TILE_PX, ZoomableSlide
from hpc_assets.slides.files import stamp
from hpc_assets.slides.header import BadSlideError

_MOST_LISTED = 300
_LAYERS = {"hpc": hpc_layer, "risk": risk_layer, "subtype": subtype_layer}

routes = Blueprint("slides", __name__)


@routes.get("/tiles/<pack>/<int:tile_id>.jpg")
def tile(pack: str, tile_id: int) -> Response:
    if not re.fullmatch("[0-9a-f]{32}", pack) or tile_id >= 2**31:
        abort(404)
    return jpeg_of(Tile(pack, tile_id))


def jpeg_of(tile: Tile) -> Response:
    return Response(visit.shown.jpeg(tile) or abort(404), mimetype="image/jpeg")


@routes.get("/slides/")
def overview() -> str:
    wanted = request.args.get("find", "").strip()
    ids = pl.col("slide_id", "patient_id").str.to_lowercase()
    is_wanted = pl.any_horizontal(ids.str.contains(wanted.lower(), literal=True))
    found = {cohort: visit.shown.slides(cohort).filter(is_wanted) for cohort in visit.shown.cohorts}
    return render_template("slides.html", found=found, wanted=wanted, most=_MOST_LISTED)


@routes.get("/slides/<cohort>/<pack>")
def viewer(cohort: str, pack: str) -> str:
    slide = _slide(cohort, pack)
    zoomable = _opened(slide)
    boxes = Pack(visit.state.lake.root, pack).index().select("tile_id", "x", "y", "size")
    marked = [box for id_, *box in boxes.rows() if str(id_) == request.args.get("tile")]
    settings = {
        "size": zoomable.size,
        "bounds": zoomable.bounds,
        "tilePx": TILE_PX,
        "overlapPx": OVERLAP_PX,
        "mpp": slide["mpp"],
        "marked": next(iter(marked), None),
    }
    return render_template("viewer.html", slide=slide, settings=settings, zoomable=zoomable)


@routes.get("/slides/<cohort>/<pack>/<int:level>/<int:column>_<int:row>.jpg")
def deep_zoom_tile(cohort: str, pack: str, level: int, column: int, row: int) -> Response:
    try:
        jpeg = _opened(_slide(cohort, pack)).jpeg(level, column, row)
    except ValueError:
        abort(404)
    return Response(jpeg, mimetype="image/jpeg")


@routes.get("/slides/<cohort>/<pack>/layers/<name>")
def layer(cohort: str, pack: str, name: str) -> dict[str, Any]:
    make = _LAYERS.get(name) or abort(404)
    if name != "hpc":
        visit.require_unblinded()
    described = visit.log.of(Description, visit.shown.clustering)
    if visit.is_blind:
        described = [entry for entry in described if entry.answer.assessor == visit.assessor]
    return make(visit.shown, _slide(cohort, pack), labels_of(described))._asdict()


def _slide(cohort: str, pack: str) -> Row:
    """By its content, so that a tile's link leads to its slide under any later name."""
    if (
        cohort in visit.shown.cohorts
        and (rows := visit.shown.slides(cohort).filter(pack=pack)).height
    ):
        return rows.row(0, named=True)
    return abort(404, f"This slide is no longer among those of {cohort}.")


def _opened(slide: Row) -> ZoomableSlide:
    path = visit.shown.study.cohorts[slide["cohort"]].folder / slide["path"]
    try:
        return _open(visit.state.lake.root, path, tuple(stamp(path)), slide["sha256"])
    except (OSError, BadSlideError) as error:
        abort(404, f"{path} cannot be opened. Check that its disk is mounted. {error}")


@lru_cache(8)
def _open(lake_root: Path, path: Path, _stamp: tuple[int, ...], sha256: str) -> ZoomableSlide:
    if hash_of(Lake(lake_root), path) != sha256:
        abort(
            409, f"{path} has changed since it was tiled, so no overlay would fit. Use `hpc run`."
        )
    return ZoomableSlide(path)
