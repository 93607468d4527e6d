"""Each cohort's immune correlations and gene sets: what was tested, and the strongest results."""

import polars as pl

from hpc_assets.report.page.frames import Row, by_cohort
from hpc_assets.report.page.notes import fact
from hpc_assets.report.results import Results

_MOST_LISTED = 25


def ranked_correlations(results: Results) -> pl.DataFrame:
    known = results.read("immune_correlations").drop_nulls("rho")
    return known.sort("q", -pl.col("rho").abs(), "cohort", "hpc", "feature", nulls_last=True)


def ranked_gene_sets(results: Results) -> pl.DataFrame:
    """By the q from permuting patients, since permuting genes overcalls."""
    found = results.read("gsea_results").drop("leading_edge")
    return found.sort(
        "q_patient", -pl.col("nes").abs(), "cohort", "hpc", "gene_set", nulls_last=True
    )


def immune_runs(results: Results) -> dict[str, Row]:
    limit = results.study.biology.immune_q
    return {
        cohort: {
            "pairs": part.height,
            "features": part["feature"].n_unique(),
            "fewest_patients": part["n"].min(),
            "most_patients": part["n"].max(),
            "marked": (part["q"] < limit).sum(),
            "strongest": part.head(_MOST_LISTED).to_dicts(),
        }
        for cohort, part in _cohorts(results, ranked_correlations(results)).items()
    }


def gsea_runs(results: Results) -> dict[str, Row]:
    limit, expression = results.study.biology.gsea_q, results.read("expression")
    return {
        cohort: {
            "pairs": part.height,
            "sets": part["gene_set"].n_unique(),
            "patients": fact(results, "gsea_results", "patients", cohort),
            "genes": fact(results, "gsea_results", "genes", cohort),
            "is_scaled": expression.filter(cohort=cohort)["is_scaled"].any(),
            "marked_by_gene": (part["q"] < limit).sum(),
            "marked_by_patient": (part["q_patient"] < limit).sum(),
            "strongest": part.head(_MOST_LISTED).to_dicts(),
        }
        for cohort, part in _cohorts(results, ranked_gene_sets(results)).items()
    }


def _cohorts(results: Results, frame: pl.DataFrame) -> dict[str, pl.DataFrame]:
    parts = by_cohort(results.study, frame).partition_by("cohort")
    return {part["cohort"][0]: part for part in parts}
