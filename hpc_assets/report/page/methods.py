"""The values that the fits really used, where the data can make them differ from the settings."""

from dataclasses import dataclass
from pathlib import Path

from hpc_assets.report.page.frames import Row, first_row
from hpc_assets.report.page.notes import fact
from hpc_assets.report.results import Results


@dataclass(frozen=True)
class ValuesUsed:
    """A value is None if the step that records it gave no result."""

    training_tiles: int | None
    adopted: Row | None
    """The facts of a pretrained encoder, or of imported features."""
    imported: list[str]
    """Cohorts that have features in place of slides."""
    batch_size: int
    steps: int
    first_loss: float | None
    last_loss: float | None
    folds: Row
    """The facts of the step `folds`."""
    sampled_tiles: int | None
    neighbours: int | None
    voters: int | None
    is_coarsened: bool
    is_continuum: bool
    chosen: Row | None
    has_model: bool
    baseline_covariates: list[str]
    has_site_baseline: bool
    adjusted_for: list[str]
    horizons_years: list[float]
    gene_sets: str | None
    heights: dict[str, int]
    """Rows in the tables that the page counts but does not print."""


def values_used(results: Results) -> ValuesUsed:
    study, read = results.study, results.read
    tiles, chosen = fact(results, "encoder", "tiles"), first_row(read("chosen_model"))
    terms, ratios = read("baseline_terms"), read("hazard_ratios")
    return ValuesUsed(
        training_tiles=tiles,
        adopted=next((dict(n.facts) for n in results.notes if "variance_kept" in n.facts), None),
        imported=[name for name, cohort in study.cohorts.items() if cohort.features],
        batch_size=min(study.encoder.batch_size, tiles or study.encoder.batch_size),
        steps=read("encoder").height,
        first_loss=fact(results, "encoder", "first_loss"),
        last_loss=fact(results, "encoder", "last_loss"),
        folds=next((dict(n.facts) for n in results.notes if n.asset == "folds"), {}),
        voters=fact(results, "atlas", "voters"),
        sampled_tiles=fact(results, "atlas", "sampled_tiles"),
        neighbours=fact(results, "atlas", "neighbours"),
        is_coarsened=bool(fact(results, "atlas", "is_coarsened")),
        is_continuum=bool(fact(results, "model_selection", "is_continuum")),
        chosen=chosen,
        has_model=bool(chosen and chosen["alpha"] is not None),
        baseline_covariates=sorted(set(terms.filter(model="clinical")["covariate"])),
        has_site_baseline="site" in terms["model"],
        adjusted_for=sorted(set(ratios["covariate"]) - {"risk_group"}),
        horizons_years=sorted(set(read("time_auc")["horizon_years"])),
        # The folder would tell the reader nothing but the layout of the author's disk.
        gene_sets=Path(study.gene_sets).name if study.gene_sets else None,
        heights={table: read(table).height for table in ("umap", "calibration", "hpc_stability")},
    )
