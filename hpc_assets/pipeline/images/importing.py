"""Copying a feature file into a pack, which then stands for the slide's tiles."""

from pathlib import Path

import polars as pl

from hpc_assets.inputs.feature_files import (
    read_feature_blocks,
    read_feature_header,
    read_positions,
    scale_of,
)
from hpc_assets.lake.packs import Pack
from hpc_assets.pipeline.images.packing import Tiled
from hpc_assets.study.features import FeatureSource


def import_features(source: FeatureSource, path: Path, mpp: float, pack: Pack) -> Tiled:
    """A tile's id is its row in the file. What is measured on pixels is null."""
    header = read_feature_header(path)
    if not header.n_tiles:
        pack.write_features(pl.DataFrame(), [])
        reason = f"{header.tool} found no tissue tile in it. Check its segmentation."
        return Tiled(status="empty", reason=reason, n_tiles=0)
    scale = scale_of(header, source, mpp)
    unmeasured = {name: pl.lit(None, pl.Float64) for name in ("background", "blur", "pen")}
    index = pl.DataFrame(read_positions(path, mpp), ("x", "y"), orient="row").with_columns(
        tile_id=pl.int_range(pl.len()), size=scale.tile_px, **unmeasured
    )
    pack.write_features(index, read_feature_blocks(path))
    return Tiled(status="done", n_tiles=header.n_tiles, kind=scale.kind)
