"""What the app shows, from one generation of the catalog."""

from collections import defaultdict
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

import polars as pl

from hpc_assets.lake.duck import run_file
from hpc_assets.lake.packs import Pack
from hpc_assets.lake.schema import Table
from hpc_assets.pipeline.hpcs.artefacts import ARTEFACT_GALLERY, ARTEFACTS
from hpc_assets.pipeline.hpcs.atlas import ATLAS, TILE_HPCS
from hpc_assets.pipeline.hpcs.gallery import HPC_GALLERY
from hpc_assets.pipeline.hpcs.maps import SUPER_CLUSTERS
from hpc_assets.pipeline.images.tiles import SLIDE_TILING
from hpc_assets.pipeline.inputs.intake import SLIDES
from hpc_assets.pipeline.served import Served
from hpc_assets.report.figures.colours import super_cluster_name

Row = dict[str, Any]

_TILES_OF_PATIENT = 8


class Tile(NamedTuple):
    pack: str
    tile_id: int


class Hpc(NamedTuple):
    number: int
    share: float
    super_cluster: str
    """As PAGA proposes it."""


class Shown:
    def __init__(self, served: Served) -> None:
        self.served, self.study = served, served.study
        self.resolution, self.clustering = served.resolution, served.clustering
        self.read = cache(served.read)
        self.slides = cache(self._slides)
        self.test_tiles = cache(self._test_tiles)
        self._spans = lru_cache(4096)(self._read_spans)

    @cached_property
    def hpcs(self) -> list[Hpc]:
        sizes = self.reported(ATLAS).sort("hpc")["n_tiles"]
        groups = dict(self.reported(SUPER_CLUSTERS)["hpc", "super_cluster"].rows())
        return [
            Hpc(hpc, size / sum(sizes), super_cluster_name(groups[hpc]) if hpc in groups else "")
            for hpc, size in enumerate(sizes)
        ]

    @cached_property
    def cohorts(self) -> list[str]:
        """Those with pixels, and discovery first."""
        names = (name for name, cohort in self.study.cohorts.items() if cohort.slides)
        return sorted(names, key=lambda name: name != self.study.discovery)

    @cached_property
    def tile_um(self) -> float | None:
        """As the tiles were cut, which study.yaml may no longer say."""
        commits = filter(None, (self.served.commit(SLIDE_TILING, name) for name in self.cohorts))
        return next(
            (c.settings["tiling.tile_px"] * c.settings["tiling.mpp"] for c in commits), None
        )

    @cached_property
    def clusters(self) -> dict[int, Row]:
        """Of the artefact pass, the most suspect first. A bundle's have no tiles to show."""
        rows = self.read(ARTEFACTS).sort("faulty_share", "cluster", descending=[True, False])
        pictured = rows.join(self.read(ARTEFACT_GALLERY), "cluster", "semi", maintain_order="left")
        return {row["cluster"]: row for row in pictured.iter_rows(named=True)}

    def reported(self, table: Table, cohort: str | None = None) -> pl.DataFrame:
        return self.read(table, cohort).filter(pl.col("resolution") == (self.resolution or 0))

    def galleries(self, hpc: int) -> dict[str, list[Row]]:
        return {
            cohort: self.reported(HPC_GALLERY, cohort).filter(hpc=hpc).sort("position").to_dicts()
            for cohort in self.cohorts
        }

    def cluster_gallery(self, cluster: int) -> list[Row]:
        return self.read(ARTEFACT_GALLERY).filter(cluster=cluster).sort("position").to_dicts()

    def jpeg(self, tile: Tile) -> bytes | None:
        """As it is stored, so nothing is decoded."""
        pack = Pack(self.served.lake.root, tile.pack)
        if not pack.path("jpegs").exists():
            return None
        spans = self._spans(pack)
        if (at := spans["tile_id"].search_sorted(tile.tile_id)) == spans.height:
            return None
        tile_id, offset, length = spans.row(at)
        with pack.path("jpegs").open("rb") as file:
            file.seek(offset)
            return file.read(length) if tile_id == tile.tile_id else None

    def _read_spans(self, pack: Pack) -> pl.DataFrame:
        return pack.index().select("tile_id", "offset", "length")

    def _slides(self, cohort: str) -> pl.DataFrame:
        """Those that gave tiles."""
        tiled = self.read(SLIDE_TILING, cohort).filter(status="done")
        listed = self.read(SLIDES, cohort).select("slide_id", "patient_id", "path")
        return tiled.join(listed, on="slide_id").sort("slide_id")

    def _test_tiles(self, cohort: str) -> list[dict[str, list[Tile]]]:
        """By HPC and by patient, a few random tiles."""
        lake, by_hpc = self.served.lake, [defaultdict[str, list[Tile]](list) for _ in self.hpcs]
        views = {
            table: lake.paths(filter(None, [self.served.stored(table, cohort)]))
            for table in (TILE_HPCS, SLIDES, SLIDE_TILING)
        }
        rows = run_file("test_tiles", views, resolution=self.resolution, most=_TILES_OF_PATIENT)
        for hpc, patient_id, pack, tile_id in rows.iter_rows():
            by_hpc[hpc][patient_id].append(Tile(pack, tile_id))
        return list(map(dict, by_hpc))
