"""A synthetic study of feature files, shaped like the paper's: a discovery cohort and a trial."""

from pathlib import Path

import h5py
import numpy as np
import polars as pl
from numpy.typing import NDArray

from benchmarks.embeddings import PHENOTYPES, Tissue
from hpc_assets.progress import progress

_DISCOVERY_SHARE, _GENES, _GENE_SETS, _IMMUNE_FEATURES = 0.27, 20_530, 50, 30
_STUDY = """\
synthetic: true
gene_sets: gene_sets.gmt
discovery: hospital
cohorts:
  hospital:
    features: {path: hospital, encoder: synthetic, tile_px: 224, mpp: 1}
    clinical: hospital.csv
    expression: expression.tsv
    immune: immune.csv
  trial:
    features: {path: trial, encoder: synthetic, tile_px: 224, mpp: 1}
    clinical: trial.csv
survival: {validation_arms: [control], separate_arms: [[treated]]}
"""


def write_study(folder: Path, slides: int, tiles: int, atlas_tiles: int) -> Path:
    """Each slide has a patient of its own, whose hazard and genes follow their phenotypes."""
    if (study := folder / "study.yaml").exists():
        return study
    tissue, rng = Tissue(), np.random.default_rng(0)
    ids = np.array([f"SYN-{number:04}" for number in range(slides)])
    shares = np.array([tissue.shares(rng) for _ in ids])
    areas = rng.gamma(4, size=slides)
    sizes = rng.multinomial(tiles, areas / areas.sum())
    cohorts = np.where(np.arange(slides) < _DISCOVERY_SHARE * slides, "hospital", "trial")
    for at in progress(range(slides), slides, "Drawing feature files"):
        (folder / cohorts[at]).mkdir(parents=True, exist_ok=True)
        with h5py.File(folder / cohorts[at] / f"{ids[at]}.h5", "w") as file:
            file["features"] = tissue.slide(shares[at], sizes[at], rng)
            file["coords"] = 224 * np.column_stack(np.divmod(np.arange(sizes[at]), 80))
    levels = (shares - shares.mean(axis=0)) / shares.std(axis=0)
    clinical, is_trial = _clinical(ids, levels, rng), cohorts == "trial"
    clinical.filter(is_trial).write_csv(folder / "trial.csv")
    clinical.filter(~is_trial).drop("arm").write_csv(folder / "hospital.csv")
    _write_omics(folder, ids[~is_trial].tolist(), levels[~is_trial], rng)
    study.write_text(f"{_STUDY}atlas: {{tiles: {atlas_tiles}}}\n", encoding="utf-8")
    return study


def _clinical(
    ids: NDArray[np.str_], levels: NDArray[np.float64], rng: np.random.Generator
) -> pl.DataFrame:
    death = rng.exponential(4000 / np.exp(levels @ rng.normal(0, 0.12, PHENOTYPES)))
    last_seen, count = rng.uniform(300, 3000, len(ids)), len(ids)
    return pl.DataFrame(
        {
            "patient_id": ids,
            "os_days": np.ceil(np.minimum(death, last_seen)),
            "os_event": (death < last_seen).astype(int),
            "age": rng.integers(40, 85, count),
            "sex": rng.choice(["female", "male"], count),
            "stage": rng.choice(["II", "III"], count),
            "site": rng.choice(list("ABCDEF"), count),
            "arm": rng.choice(["control", "treated", "treated"], count),
        }
    )


def _write_omics(
    folder: Path, ids: list[str], levels: NDArray[np.float64], rng: np.random.Generator
) -> None:
    genes = np.array([f"SYN{number:05}" for number in range(_GENES)])
    values, lines = rng.normal(8, 1, (_GENES, len(ids))), []
    for at in range(_GENE_SETS):
        members = rng.choice(_GENES, rng.integers(90, 201), replace=False)
        values[members] += 0.3 * levels[:, at]
        lines.append("\t".join([f"Synthetic set {at}", "", *genes[members]]) + "\n")
    (folder / "gene_sets.gmt").write_text("".join(lines), encoding="utf-8")
    expression = pl.DataFrame(values.round(3), ids, orient="row")
    expression.insert_column(0, pl.Series("gene", genes))
    expression.write_csv(folder / "expression.tsv", separator="\t")
    scores = {f"score {at}": rng.normal(levels[:, at]) for at in range(_IMMUNE_FEATURES)}
    pl.DataFrame({"patient_id": ids, **scores}).write_csv(folder / "immune.csv")
