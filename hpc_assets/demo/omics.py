"""Invented genes and immune scores, some of which follow the patients' tissue."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import polars as pl
from numpy.random import Generator

from hpc_assets.demo.patients import Patient
from hpc_assets.demo.textures import TISSUES

_SET_SIZE = 25
_UNRELATED_SETS = 7


def write_omics(
    folder: Path, gene_sets: Path, patients: Mapping[str, Patient], rng: Generator
) -> None:
    """Each tissue has a gene set and a score that rise with it. The others are noise."""
    shares = np.log([[patient.shares[name] for patient in patients.values()] for name in TISSUES])
    signals = dict(zip(TISSUES, shares - shares.mean(axis=1, keepdims=True), strict=True))
    signals |= {f"unrelated {n + 1}": np.zeros(len(patients)) for n in range(_UNRELATED_SETS)}
    planted = np.array(list(signals.values()))
    ids = list(patients)

    genes = [f"SYN{number:03}" for number in range(len(signals) * _SET_SIZE)]
    values = rng.normal(8 + planted.repeat(_SET_SIZE, axis=0), 1).round(3)
    expression = pl.DataFrame({"gene": genes}).hstack(pl.DataFrame(values, ids, orient="row"))
    expression.write_csv(folder / "expression.tsv", separator="\t")
    lines = (
        "\t".join([f"Synthetic {name} genes", "", *genes[at * _SET_SIZE :][:_SET_SIZE]]) + "\n"
        for at, name in enumerate(signals)
    )
    gene_sets.write_text("".join(lines), encoding="utf-8")

    scores = dict(
        zip((f"{name} score" for name in signals), rng.normal(planted, 0.3).round(3), strict=True)
    )
    pl.DataFrame({"patient_id": ids, **scores}).write_csv(folder / "immune.csv")
