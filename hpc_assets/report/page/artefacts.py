"""The clusters of the artefact pass, each with the tiles by which a person can judge it."""

from dataclasses import dataclass

import polars as pl

from hpc_assets.report.page.frames import Row
from hpc_assets.report.results import Results

_TILES_OF_KEPT = 16
"""Kept clusters number over a hundred, and whole galleries would double the file."""


@dataclass(frozen=True)
class ArtefactPass:
    clustering: str
    dropped: list[Row]
    kept: list[Row]
    n_clusters: int
    n_sampled: int
    n_reviewed: int


def artefact_pass(results: Results) -> ArtefactPass | None:
    clusters, gallery = results.read("artefacts"), results.read("artefact_gallery")
    if clusters.is_empty():
        return None
    ordered = clusters.sort("faulty_share", "cluster", descending=[True, False])
    first_tiles = gallery.filter(pl.col("position") < _TILES_OF_KEPT)
    return ArtefactPass(
        clustering=clusters["clustering"][0],
        dropped=_with_galleries(ordered.filter(is_dropped=True), gallery),
        kept=_with_galleries(ordered.filter(is_dropped=False), first_tiles),
        n_clusters=clusters.height,
        n_sampled=int(clusters["n_tiles"].sum()),
        n_reviewed=clusters.filter(decided_by="person").height,
    )


def _with_galleries(clusters: pl.DataFrame, gallery: pl.DataFrame) -> list[Row]:
    return [
        row | {"gallery": gallery.filter(cluster=row["cluster"]).sort("position")}
        for row in clusters.iter_rows(named=True)
    ]
