"""`hpc export anndata`: a row for each tile, with its embedding, its place and its HPC."""

from collections.abc import Iterable
from typing import Any

import polars as pl

from hpc_assets.assessment.answers import Description
from hpc_assets.assessment.pooling import labels_of
from hpc_assets.errors import StudyError
from hpc_assets.export.destination import atomic_path, megabytes, require_suffix
from hpc_assets.export.h5ad import Block, write_h5ad
from hpc_assets.export.request import Request
from hpc_assets.lake.graph import Graph
from hpc_assets.lake.store import Lake, read_files
from hpc_assets.pipeline.hpcs.atlas import ATLAS, TILE_HPCS
from hpc_assets.pipeline.hpcs.maps import SUPER_CLUSTERS
from hpc_assets.pipeline.reviews.journal import read_log
from hpc_assets.pipeline.served import Served, Slide
from hpc_assets.progress import progress
from hpc_assets.report.figures.colours import hpc_colour, super_cluster_colour, super_cluster_name

_IDS = ("cohort", "slide_id", "patient_id")


def export_anndata(lake: Lake, graph: Graph, request: Request) -> None:
    require_suffix(out := request.out, ".h5ad")
    served = Served(lake, graph)
    slides = served.slides(request.cohort)
    tiles, n_tiles = _LabelledTiles(served, slides), sum(slide.n_tiles for slide in slides)
    with atomic_path(out) as path:
        blocks = map(tiles.block, progress(slides, len(slides), "Writing slides"))
        write_h5ad(path, n_tiles, blocks, tiles.description())
    print(f"Wrote {n_tiles:,} tiles of {len(slides):,} slides to {out} ({megabytes(out)}).")
    served.print_left_out(request.cohort, slides)


class _LabelledTiles:
    def __init__(self, served: Served, slides: list[Slide]) -> None:
        for cohort in dict.fromkeys(slide.cohort for slide in slides):
            # Tiles that only wait for their labels would pass for artefacts.
            labels = served.stored(TILE_HPCS, cohort)
            if served.resolution is None or not (labels and labels.files):
                raise StudyError(
                    f"The tiles of {cohort} have no reported HPCs yet. Run `hpc run`, or write "
                    "their vectors alone with `hpc export features`."
                )
        assert served.resolution
        self._served, self._resolution = served, served.resolution
        self._ids = {name: _enum(sorted({getattr(s, name) for s in slides})) for name in _IDS}
        hpcs = served.read(ATLAS).group_by("resolution").agg(pl.col("hpc").sort())
        self._hpcs: dict[float, list[int]] = dict(sorted(hpcs.rows()))
        self._types = {resolution: _enum(each) for resolution, each in self._hpcs.items()}
        groups = served.read(SUPER_CLUSTERS).filter(resolution=self._resolution)
        self._groups = sorted(set(groups["super_cluster"]))
        self._group_type = _enum(map(super_cluster_name, self._groups))
        self._group_of = {
            h: super_cluster_name(g) for h, g in groups["hpc", "super_cluster"].rows()
        }
        # From the journal, as the catalog has them: a label waits for no run.
        self._label_of = labels_of(read_log(served.lake.root).of(Description, served.clustering))
        self._label_type = _enum(sorted(set(self._label_of.values())))

    def description(self) -> dict[str, Any]:
        served = self._served
        facts = {
            "release": served.release or "",
            "clustering": served.clustering,
            "resolution": self._resolution,
            "encoder": served.encoder,
            "synthetic": served.study.synthetic,
            "hpc_colors": [hpc_colour(hpc) for hpc in self._hpcs[self._resolution]],
        }
        if self._groups:
            facts["super_cluster_colors"] = [super_cluster_colour(each) for each in self._groups]
        return facts

    def block(self, slide: Slide) -> Block:
        tiles, vectors = self._served.embedded_tiles(slide)
        labels = read_files([self._served.shard(TILE_HPCS, *slide[:2])])
        by_resolution = {
            resolution: tiles.join(
                labels.filter(resolution=resolution), "tile_id", "left", maintain_order="left"
            )
            for resolution in self._hpcs
        }
        hpc, vote_share = by_resolution.pop(self._resolution)["hpc", "vote_share"]
        label = hpc.replace_strict(self._label_of, default=None, return_dtype=pl.String)
        columns: dict[str, pl.Expr | pl.Series] = {
            "mpp": pl.lit(slide.mpp, pl.Float64),
            "hpc": hpc.cast(pl.String).cast(self._types[self._resolution]),
            "hpc_label": label.cast(self._label_type),
            "vote_share": vote_share,
            "is_artefact": hpc.is_null(),
        }
        if self._groups:
            groups = hpc.replace_strict(self._group_of, return_dtype=pl.String)
            columns["super_cluster"] = groups.cast(self._group_type)
        for resolution, rows in by_resolution.items():
            columns[f"hpc_at_{resolution}"] = (
                rows["hpc"].cast(pl.String).cast(self._types[resolution])
            )
        ids = (pl.lit(getattr(slide, name), kind).alias(name) for name, kind in self._ids.items())
        names = f"{slide.cohort}/{slide.slide_id}/" + tiles["tile_id"].cast(pl.String)
        centres = tiles.select(pl.col("x", "y") + pl.col("size") / 2).to_numpy()
        return Block(names, tiles.select(*ids, pl.all(), **columns), vectors, centres)


def _enum(values: Iterable[object]) -> pl.Enum:
    return pl.Enum([str(value) for value in values])
