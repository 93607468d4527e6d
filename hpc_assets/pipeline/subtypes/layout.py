"""The spatial test of each slide's map of subtypes."""

from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from hpc_assets.lake.files import digest
from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.lake.store import read_files
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.subtypes.tables import SUBTYPE_TILES
from hpc_assets.progress import progress
from hpc_assets.subtypes.fdr import q_values
from hpc_assets.subtypes.spatial import join_count_test

_VERSION = 1

_SLIDE_TEST = Table(
    "subtype_layout_tests",
    "One slide's test. It is kept apart from its q, which moves with the cohort.",
    (
        c.SLIDE_ID,
        Column("n_tiles", "INTEGER", "Tiles of the sub-grid, which share no pixel."),
        Column("n_pairs", "INTEGER", "Pairs of them that are next to each other."),
        Column("same_share", "DOUBLE", "Share of the pairs that are of one class.", True),
        Column("expected_share", "DOUBLE", "Its mean when the slide's tiles are permuted.", True),
        Column("p", "DOUBLE", "One-sided. Null without pairs, or with only one class.", True),
    ),
    key=("slide_id",),
)
SUBTYPE_LAYOUT = Table(
    "subtype_layout",
    "Whether each slide's tiles of one class lie together more than by chance.",
    (
        c.COHORT,
        *_SLIDE_TEST.columns,
        Column("q", "DOUBLE", "Benjamini-Hochberg, over the cohort's tested slides.", True),
    ),
    key=("cohort", "slide_id"),
)


@Step(
    group="subtypes",
    writes=(SUBTYPE_LAYOUT,),
    reads=(SUBTYPE_TILES,),
    partitioned_by=("cohort",),
    settings=("seed", "subtyping.overlap", "subtyping.permutations"),
    version=_VERSION,
)
def subtype_layout(work: Work) -> None:
    """The spatial test: neighbours of one class, against permutations within the slide."""
    shards = work.shards(SUBTYPE_TILES)
    files = [
        _tested(work, slide_id, shard)
        for slide_id, shard in progress(shards.items(), len(shards), "Testing layouts")
    ]
    tests = read_files(files) if files else _SLIDE_TEST.empty()
    work.write(SUBTYPE_LAYOUT, tests.with_columns(q=q_values(tests["p"])))


def _tested(work: Work, slide_id: str, shard: Path) -> Path:
    settings, content = work.study.subtyping, work.lake.shard_key(shard)
    stride, permutations = settings.strides_per_tile, settings.permutations
    key = digest(_VERSION, content, stride, permutations, work.study.seed)
    test = partial(_test, shard, stride, permutations, int(key, 16))
    return work.lake.shard(_SLIDE_TEST, key, {"slide_id": slide_id}, test)


def _test(shard: Path, stride: int, permutations: int, seed: int) -> pl.DataFrame:
    tiles = read_files([shard], "grid_row", "grid_column", pl.col("subtype").rank("dense"))
    rows, columns, labels = tiles.to_numpy().astype(np.intp).T
    random = np.random.default_rng(seed)
    found = join_count_test(
        rows, columns, labels, stride=stride, permutations=permutations, random=random
    )
    return pl.DataFrame([found._asdict()])
