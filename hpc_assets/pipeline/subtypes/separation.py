"""Whether the subtype models' features still show which cohort a tile is from."""

from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hpc_assets.lake.files import digest
from hpc_assets.lake.packs import Pack
from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.lake.store import read_files
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.inputs.folds import FOLDS
from hpc_assets.pipeline.subtypes.ensemble import ENSEMBLE_SETTINGS, MODELS, Ensembles
from hpc_assets.pipeline.subtypes.pixels import subtype_reader
from hpc_assets.pipeline.subtypes.tables import SUBTYPE_SLIDES, SUBTYPE_TILING, VARIANT
from hpc_assets.pipeline.subtypes.training_set import (
    SUBTYPE_TRAINING_SET,
    SUBTYPE_VARIANTS,
    trained_variants,
)
from hpc_assets.progress import progress
from hpc_assets.subtypes.separation import LEAST_PATIENTS, separation

MOST_PATIENTS = 40
TILES_EACH = 16
_VERSION = 2

_FEATURES = Table(
    "separation_features",
    "One model's features for some tiles of one slide.",
    (Column("position", "INTEGER", "The tile's row."), Column("features", "FLOAT[]", "Features.")),
    key=("position",),
)
COHORT_SEPARATION = Table(
    "cohort_separation",
    "How well each subtype model's features tell a cohort's tiles from the discovery cohort's.",
    (
        c.COHORT,
        VARIANT,
        Column("held_out_fold", "VARCHAR", "The model, and the discovery patients compared."),
        Column(
            "auc",
            "DOUBLE",
            "Of a logistic probe, on patients that neither it nor the model saw; 0.5 is chance. "
            f"Null with under {LEAST_PATIENTS} patients on a side.",
            True,
        ),
    ),
    key=("cohort", "variant", "held_out_fold"),
)


@Step(
    group="subtypes",
    writes=(COHORT_SEPARATION,),
    reads=(SUBTYPE_TILING, SUBTYPE_SLIDES, SUBTYPE_TRAINING_SET, SUBTYPE_VARIANTS, FOLDS, *MODELS),
    partitioned_by=("cohort",),
    settings=(*ENSEMBLE_SETTINGS, "discovery", "subtype_plans", "seed"),
    version=_VERSION,
    lock="device",
)
def cohort_separation(work: Work) -> None:
    """What adversarial training is meant to lower: the cohort's trace in the features."""
    study, ensembles, rows = work.study, Ensembles(work), []
    unseen = work.read(SUBTYPE_SLIDES).filter(role="unseen").select("slide_id", "patient_id")
    others = work.read(SUBTYPE_TILING).filter(status="done").join(unseen, on="slide_id")
    discovery = work.read(SUBTYPE_TRAINING_SET).filter(cohort=study.discovery)
    discovery = discovery.join(work.read(FOLDS), on="patient_id")
    variants = trained_variants(work) if work.cohort != study.discovery and unseen.height else []
    used: list[Path] = []
    models = [(variant, fold) for variant in variants for fold in study.fold_names[:-1]]
    for variant, fold in progress(models, len(models), "Probing features"):
        own = _few(discovery.filter(tile_mpp=variant.mpp, fold=fold))
        slides = own.vstack(_few(others.filter(tile_mpp=variant.mpp)))
        auc = None
        if own.height:
            features, slide, shards = _features(work, ensembles, variant.name, fold, slides)
            used += shards
            auc = separation(features, slide >= own.height, slide)
        rows.append((work.cohort, variant.name, fold, auc))
    work.write(COHORT_SEPARATION, COHORT_SEPARATION.from_rows(rows))
    work.name_files(COHORT_SEPARATION, used)


def _few(slides: pl.DataFrame) -> pl.DataFrame:
    """One slide of each of some patients. Content keys are as good as a shuffle."""
    one_each = slides.sort("pack").unique("patient_id", keep="first", maintain_order=True)
    return one_each.head(MOST_PATIENTS).select("pack", "n_tiles")


def _features(
    work: Work, ensembles: Ensembles, variant: str, fold: str, slides: pl.DataFrame
) -> tuple[NDArray[np.float32], NDArray[np.int64], list[Path]]:
    """Of random tiles, each with the row of its slide. A slide is read once for each model."""
    recipe = digest(_VERSION, ensembles.key(variant, fold), work.study.seed)

    def compute(pack: str, count: int) -> pl.DataFrame:
        from hpc_assets.subtypes.prediction import features

        rng = np.random.default_rng([work.study.seed, int(pack, 16)])
        rows = rng.choice(count, min(count, TILES_EACH), replace=False)
        reader = subtype_reader(work, [(Pack(work.lake.root, pack), rows)])
        (network,) = ensembles.networks(variant, fold)
        batches = reader.in_order(ensembles.batch_size(), "Batches")
        device, precision = ensembles.device, work.study.compute.precision
        found = np.concatenate([features(network, batch, device, precision) for batch in batches])
        return pl.DataFrame({"position": rows, "features": found})

    shards = [
        work.lake.shard(_FEATURES, digest(recipe, pack), {}, partial(compute, pack, count))
        for pack, count in slides.rows()
    ]
    found = read_files(shards, "features").to_series()
    counts = slides["n_tiles"].clip(upper_bound=TILES_EACH)
    vectors = found.explode().to_numpy().reshape(len(found), -1)
    return vectors, np.arange(len(shards)).repeat(counts), shards
