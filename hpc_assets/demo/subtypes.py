"""Invented molecular subtypes, each of which is rich in one tissue."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import polars as pl
from numpy.random import Generator
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax

from hpc_assets.demo.patients import Patient

TISSUE_OF_SUBTYPE = {
    "canonical": "tumour",
    "immune": "lymphocytes",
    "mesenchymal": "stroma",
    "mucinous": "mucin",
}
SUBTYPES = tuple(TISSUE_OF_SUBTYPE)
_UNCLASSIFIED_SHARE = 0.1
# A trait's two values, and the chance of the first in each of `SUBTYPES`.
_TRAITS = {
    "mismatch_repair": ("deficient", "proficient", (0.03, 0.8, 0.05, 0.2)),
    "driver_gene": ("mutant", "wild type", (0.25, 0.2, 0.3, 0.85)),
    "methylation": ("high", "low", (0.1, 0.65, 0.15, 0.4)),
}
_TYPICAL_COPY_NUMBER_CHANGES = (60, 12, 50, 25)


def draw_subtypes(rng: Generator, patients: Mapping[str, Patient]) -> pl.DataFrame:
    """patient_id, true_subtype, the label `subtype`, and RNA's probability of each subtype."""
    ids, tissues = list(patients), TISSUE_OF_SUBTYPE.values()
    shares = np.array([[each.shares[name] for name in tissues] for each in patients.values()])
    richness = (shares - shares.mean(axis=0)) / shares.std(axis=0).clip(1e-6)
    # Each subtype has as many places to fill, so that a small cohort has all of them.
    places = np.arange(len(ids)) % len(SUBTYPES)
    truth = places[linear_sum_assignment(richness[:, places], maximize=True)[1]]

    is_own = np.eye(len(SUBTYPES), dtype=bool)[truth]
    logits = rng.normal(richness, 0.3)
    logits[is_own] = logits.max(axis=1) + 0.2
    probabilities = softmax(logits, axis=1)
    least_sure = np.argsort(probabilities[is_own])[: round(_UNCLASSIFIED_SHARE * len(ids))]
    names = [SUBTYPES[index] for index in truth]
    labels = ["unclassified" if at in least_sure else name for at, name in enumerate(names)]
    scores = dict(zip(SUBTYPES, probabilities.T.round(4), strict=True))
    return pl.DataFrame({"patient_id": ids, "true_subtype": names, "subtype": labels, **scores})


def write_molecular(folder: Path, subtypes: pl.DataFrame, rng: Generator) -> None:
    """RNA scores, and traits that follow the true subtype, in unclassified patients too."""
    subtypes.select("patient_id", *SUBTYPES).write_csv(folder / "rna_scores.csv")
    truth = [SUBTYPES.index(name) for name in subtypes["true_subtype"]]
    traits = {
        name: np.where(rng.random(len(truth)) < np.take(chances, truth), first, second)
        for name, (first, second, chances) in _TRAITS.items()
    }
    changes = rng.poisson(np.take(_TYPICAL_COPY_NUMBER_CHANGES, truth))
    table = {"patient_id": subtypes["patient_id"], **traits, "copy_number_changes": changes}
    pl.DataFrame(table).write_csv(folder / "traits.csv")
