"""The random forest that makes a biopsy cohort's calls from its scores."""

import numpy as np
import polars as pl
from safetensors.numpy import load, save

from hpc_assets.errors import Problem
from hpc_assets.inputs.spelling import listed
from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.subtypes.ensemble import (
    ENSEMBLE_SETTINGS,
    MODELS,
    Ensembles,
    read_probabilities,
)
from hpc_assets.pipeline.subtypes.tables import SUBTYPE
from hpc_assets.pipeline.subtypes.training_set import (
    SUBTYPE_TRAINING_SET,
    SUBTYPE_VARIANTS,
    trained_variants,
)
from hpc_assets.subtypes.calls import score_tiles
from hpc_assets.subtypes.forest import Forest, fit_forest
from hpc_assets.subtypes.similarity import respelt

SUBTYPE_FOREST = Table(
    "subtype_forest",
    "The labelled slides that each cohort's forest is fitted on. Its trees are under `models/`.",
    (
        c.COHORT,
        c.SLIDE_ID,
        c.PATIENT_ID,
        SUBTYPE,
        Column("scores", "FLOAT[]", "The slide's scores, in the order of `subtype_classes`."),
    ),
    key=("cohort", "slide_id"),
)
_CHECK = "forests_are_fitted"


@Step(
    group="fit",
    writes=(SUBTYPE_FOREST,),
    models=(SUBTYPE_FOREST,),
    reads=(SUBTYPE_TRAINING_SET, SUBTYPE_VARIANTS, *MODELS),
    settings=(*ENSEMBLE_SETTINGS, "subtype_plans", "seed"),
    checks={_CHECK: "Each cohort that asks for a forest has calibration patients of every class."},
    lock="device",
)
def subtype_forest(work: Work) -> None:
    """A random forest from scores to calls, fitted on the pinned calibration patients."""
    parts = []
    arrays: Forest = {}
    for cohort, plan in work.study.subtype_plans.items():
        local = work.at(cohort=cohort)
        if plan.has_forest and trained_variants(local) and (fitted := _fit(local)):
            parts.append(fitted[0])
            arrays |= {f"{cohort}/{name}": values for name, values in fitted[1].items()}
    rows = pl.concat([SUBTYPE_FOREST.empty(), *parts], how="diagonal_relaxed")
    work.write(SUBTYPE_FOREST, rows, save(arrays) if arrays else None)


def read_forest(work: Work) -> Forest | None:
    if work.cohort not in work.read(SUBTYPE_FOREST)["cohort"]:
        return None
    arrays, prefix = load(work.model(SUBTYPE_FOREST)), f"{work.cohort}/"
    return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}


def _fit(work: Work) -> tuple[pl.DataFrame, Forest] | None:
    ensembles, variant = Ensembles(work), trained_variants(work)[0]
    slides = work.read(SUBTYPE_TRAINING_SET).filter("is_calibration", cohort=work.cohort)
    slides = respelt(slides.rename({"label": "subtype"}), ensembles.classes, "subtype")
    slides = slides.filter(pl.col("subtype").is_in(ensembles.classes)).sort("pack")
    if lacking := [name for name in ensembles.classes if name not in slides["subtype"]]:
        message = (
            f"Its calls are by majority, since a forest could never call {listed(lacking)}: none "
            f"of its {slides['patient_id'].n_unique()} labelled calibration patients has that "
            "class. Give the cohort `subtypes`, or raise subtyping.calibration_share."
        )
        work.report(_CHECK, Problem(work.cohort, message))
        return None
    unseen = ((slide_id, pack, None) for slide_id, pack in slides["slide_id", "pack"].rows())
    shards = ensembles.predict(variant.name, unseen).values()
    scores = np.array([score_tiles(read_probabilities(shard))[0] for shard in shards])
    classes = np.array([ensembles.classes.index(name) for name in slides["subtype"]])
    weights = slides.select(1 / pl.len().over("patient_id")).to_series().to_numpy()
    table = slides.select("cohort", "slide_id", "patient_id", "subtype")
    scored = table.with_columns(scores=pl.Series(scores.tolist(), dtype=pl.List(pl.Float32)))
    return scored, fit_forest(scores, classes, weights, work.study.seed)
