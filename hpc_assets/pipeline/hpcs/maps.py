"""How the reported HPCs lie to each other: UMAP, PAGA and super-clusters."""

import numpy as np
import polars as pl

from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.hpcs.atlas import ATLAS, ATLAS_EDGES, ATLAS_TILES, read_sample
from hpc_assets.pipeline.models.cox import CHOSEN_RESOLUTION, chosen_resolution
from hpc_assets.pipeline.sampling import sample_rows

UMAP = Table(
    "umap",
    "A random part of the atlas's tiles, laid out by UMAP.",
    (
        *c.FINAL_HPC,
        c.SLIDE_ID,
        c.TILE_ID,
        Column("umap_1", "FLOAT", "First coordinate."),
        Column("umap_2", "FLOAT", "Second coordinate."),
    ),
    key=("fold", "resolution", "slide_id", "tile_id"),
)
PAGA = Table(
    "paga",
    "How strongly two HPCs are joined in the atlas's neighbour graph. Unjoined pairs have no row.",
    (
        *c.FINAL_HPC,
        Column("other_hpc", "INTEGER", "A higher HPC."),
        Column("connectivity", "DOUBLE", "Edges between them over those of chance, at most 1."),
    ),
    key=("fold", "resolution", "hpc", "other_hpc"),
)
SUPER_CLUSTERS = Table(
    "super_clusters",
    "Groups of closely joined HPCs, proposed from PAGA and reviewed by no one.",
    (
        *c.FINAL_HPC,
        Column("super_cluster", "INTEGER", "The group, from 0."),
        Column("n_tiles", "BIGINT", "Sampled tiles in the HPC."),
        Column("x", "DOUBLE", "The HPC's place in the PAGA plot."),
        Column("y", "DOUBLE", "Its other coordinate."),
    ),
    key=("fold", "resolution", "hpc"),
)


@Step(
    group="hpcs",
    writes=(UMAP,),
    reads=(ATLAS, ATLAS_TILES, CHOSEN_RESOLUTION),
    only_fold="all",
    settings=("maps.umap_tiles", "seed"),
)
def umap(work: Work) -> None:
    """A UMAP of the atlas's tiles."""
    from hpc_assets.atlas.layout import umap_layout

    # A bundle does not say which tiles its atlas has.
    if not (work.only(ATLAS).rows and work.only(ATLAS_TILES).rows):
        work.write_parts(UMAP, [])
        return
    (z, labels), resolution = read_sample(work, work.only(ATLAS)), chosen_resolution(work)
    (rows,) = sample_rows([len(z)], work.study.maps.umap_tiles, [work.study.seed])
    # A withdrawn patient's tiles have lost their rows, but not their vectors.
    tiles = work.read(ATLAS_TILES).filter(pl.col("position").is_in(rows.tolist()))
    rows = tiles["position"].to_numpy()
    first, second = umap_layout(z[rows], work.study.seed).T
    tiles = tiles.select("slide_id", "tile_id")
    hpc = labels[resolution][rows]
    work.write(
        UMAP, tiles.with_columns(resolution=resolution, hpc=hpc, umap_1=first, umap_2=second)
    )


@Step(
    group="hpcs",
    writes=(PAGA, SUPER_CLUSTERS),
    reads=(ATLAS, ATLAS_EDGES, CHOSEN_RESOLUTION),
    only_fold="all",
    settings=("seed",),
)
def paga(work: Work) -> None:
    """PAGA connectivity between HPCs, and the super-clusters that it proposes."""
    from hpc_assets.atlas.paga import connectivities, paga_layout, super_clusters

    resolution, seed = chosen_resolution(work), work.study.seed
    hpcs = work.read(ATLAS).filter(resolution=resolution).select("resolution", "hpc", "n_tiles")
    if hpcs.is_empty():
        work.write_parts(PAGA, [])
        work.write_parts(SUPER_CLUSTERS, [])
        return
    edges = work.read(ATLAS_EDGES).filter(resolution=resolution).drop("fold", "resolution")
    links = connectivities(edges, hpcs["n_tiles"].to_numpy())
    x, y = np.asarray(paga_layout(links, hpcs.height, seed)).T
    groups = super_clusters(links, hpcs.height, seed)
    work.write(PAGA, links.with_columns(resolution=resolution))
    work.write(SUPER_CLUSTERS, hpcs.with_columns(super_cluster=groups, x=x, y=y))
