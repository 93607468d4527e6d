"""Each slide compared with the reference, once."""

from collections.abc import Mapping
from pathlib import Path
from statistics import NormalDist

import numpy as np
import polars as pl

from hpc_assets.drift.departures import MEASURES, VECTOR_MEASURES
from hpc_assets.drift.reference import Comparison, Reference
from hpc_assets.lake.files import digest
from hpc_assets.lake.step import Work
from hpc_assets.pipeline.drift import tables as t
from hpc_assets.pipeline.drift.reference import DRIFT_REFERENCE
from hpc_assets.pipeline.drift.tiles import read_sample
from hpc_assets.progress import progress

_NORMAL = NormalDist()


def profile_slides(work: Work, shards: Mapping[str, Path], reference: Reference) -> pl.DataFrame:
    known = {source: rest for _, _, source, *rest in _earlier_profiles(work).rows()}
    recipe, rows = work.only(DRIFT_REFERENCE).key, []
    for slide_id, shard in progress(shards.items(), len(shards), "Comparing slides"):
        source = digest(recipe, work.lake.shard_key(shard))
        rows.append(
            (work.cohort, slide_id, source, *(known.get(source) or _profile(shard, reference)))
        )
    return t.DRIFT_PROFILES.from_rows(rows)


def comparisons(profiles: pl.DataFrame) -> list[Comparison]:
    measured = [name for name in MEASURES if not profiles[f"{name}_z"].has_nulls()]
    return [
        Comparison(
            row["n_compared"],
            {name: _NORMAL.cdf(-row[f"{name}_z"]) for name in measured},
            {name: np.array(row[name]) for name in VECTOR_MEASURES if name in measured},
        )
        for row in profiles.iter_rows(named=True)
    ]


def _earlier_profiles(work: Work) -> pl.DataFrame:
    stored = [work.previous.tables[t.DRIFT_PROFILES.name]] if work.previous else []
    is_there = all(path.exists() for path in work.lake.paths(stored))
    return work.lake.read(t.DRIFT_PROFILES, stored if is_there else [])


def _profile(shard: Path, reference: Reference) -> list[object]:
    if not len((sample := read_sample(shard)).hpc):
        return [0, *[None] * (len(MEASURES) + len(VECTOR_MEASURES))]
    found = reference.compare(sample)
    z = {name: 0 - _NORMAL.inv_cdf(p) for name, p in found.p.items()}
    directions = {name: each.tolist() for name, each in found.directions.items()}
    return [found.size, *map(z.get, MEASURES), *map(directions.get, VECTOR_MEASURES)]
