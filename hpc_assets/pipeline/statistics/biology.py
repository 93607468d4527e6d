"""HPCs against immune features and gene sets, in each cohort that has them."""

from dataclasses import replace

import polars as pl

from hpc_assets.errors import NotEstimableError, Problem
from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.hpcs.compositions import HPC_COMPOSITIONS, clr_of
from hpc_assets.pipeline.inputs.omics import (
    EXPRESSION,
    EXPRESSION_GENES,
    GENE_SETS,
    IMMUNE_FEATURES,
    read_expression,
)
from hpc_assets.pipeline.models.cox import CHOSEN_RESOLUTION, chosen_resolution
from hpc_assets.survival.efron import Floats

IMMUNE_CORRELATIONS = Table(
    "immune_correlations",
    "Spearman's correlation of each HPC's CLR with each feature.",
    (
        c.COHORT,
        *c.FINAL_HPC,
        Column("feature", "VARCHAR", "The feature, as the table names it."),
        Column("n", "INTEGER", "Patients with both a composition and a value."),
        Column("rho", "DOUBLE", "Null with too few patients, or if either side is constant.", True),
        Column("p", "DOUBLE", "Two-sided p-value.", True),
        Column("q", "DOUBLE", "Benjamini-Hochberg over the cohort's whole matrix.", True),
    ),
    key=("cohort", "fold", "resolution", "hpc", "feature"),
)
_NES = Column("nes", "DOUBLE", "The score over the mean of its sign's null, permuting genes.", True)
_P = Column("p", "DOUBLE", "Its p-value; 0 means below 1 / permutations.", True)
GSEA_RESULTS = Table(
    "gsea_results",
    "Enrichment of each gene set among the genes that correlate with each HPC's CLR.",
    (
        c.COHORT,
        *c.FINAL_HPC,
        Column("gene_set", "VARCHAR", "The gene set."),
        Column("n_genes", "INTEGER", "Its genes that were measured."),
        Column("es", "DOUBLE", "Enrichment score. Above 0, the genes rise with the HPC."),
        _NES,
        _P,
        Column("q", "DOUBLE", "Its FDR, as in the paper. It overcalls co-expressed sets.", True),
        replace(_NES, name="nes_patient", description="The same score, permuting patients."),
        replace(_P, name="p_patient", description="Its p-value."),
        Column("q_patient", "DOUBLE", "Its FDR, from the pooled null. Trust this one.", True),
        Column("leading_edge", "VARCHAR", "The genes that make the score, joined by `;`.", True),
    ),
    key=("cohort", "fold", "resolution", "hpc", "gene_set"),
)


@Step(
    group="biology",
    writes=(IMMUNE_CORRELATIONS,),
    reads=(HPC_COMPOSITIONS, CHOSEN_RESOLUTION, IMMUNE_FEATURES),
    partitioned_by=("cohort",),
    only_fold="all",
    settings=("biology.min_patients",),
    checks={"features_can_be_correlated": "Every feature varies among enough patients."},
)
def immune_correlations(work: Work) -> None:
    """Spearman's correlation of each HPC with each immune feature, with a false discovery rate."""
    from hpc_assets.biology.correlation import correlate

    features, least = work.read(IMMUNE_FEATURES), work.study.biology.min_patients
    work.write_parts(IMMUNE_CORRELATIONS, [])
    if features.is_empty():
        return
    with work.attempt("features_can_be_correlated", work.cohort):
        patients, clr = _composed(work, features.select("patient_id").unique().sort("patient_id"))
        names = features.select("feature").unique().sort("feature")
        cells = patients.join(names, how="cross", maintain_order="left_right").join(
            features, on=["patient_id", "feature"], how="left", maintain_order="left"
        )
        values = cells["value"].to_numpy().reshape(patients.height, names.height)
        found = correlate(clr, values, names["feature"].to_list(), least)
        void = (
            found.filter(pl.col("rho").is_null().all().over("feature"))["feature"].unique().sort()
        )
        message = f"No correlation: it is constant, or known for under {least} patients with tiles."
        work.report("features_can_be_correlated", *(Problem(name, message) for name in void))
        work.write(IMMUNE_CORRELATIONS, found.with_columns(resolution=chosen_resolution(work)))


@Step(
    group="biology",
    writes=(GSEA_RESULTS,),
    reads=(HPC_COMPOSITIONS, CHOSEN_RESOLUTION, EXPRESSION, EXPRESSION_GENES, GENE_SETS),
    partitioned_by=("cohort",),
    only_fold="all",
    settings=("biology.min_patients", "biology.permutations", "biology.set_size", "seed"),
    checks={"gene_sets_can_be_tested": "There are enough patients, and genes of every set."},
    version=2,
)
def gsea_results(work: Work) -> None:
    """Gene set enrichment for each HPC, with FDRs from permuting genes and permuting patients."""
    settings, check = work.study.biology, "gene_sets_can_be_tested"
    work.write_parts(GSEA_RESULTS, [])
    if not work.only(EXPRESSION).rows:
        return
    from hpc_assets.biology.gsea import enrich

    with work.attempt(check, work.cohort):
        sets = dict(
            work.read(GENE_SETS).group_by("gene_set", maintain_order=True).agg("gene").rows()
        )
        if not sets:
            raise NotEstimableError(
                "No GSEA: name a GMT file or an Enrichr library in `gene_sets`."
            )
        ids, genes, values = read_expression(work)
        patients, clr = _composed(work, pl.DataFrame({"patient_id": ids}).with_row_index("row"))
        found = enrich(
            clr,
            values[patients["row"].to_numpy()],
            genes,
            sets,
            permutations=settings.permutations,
            set_size=settings.set_size,
            seed=work.study.seed,
        )
        work.facts |= {"patients": patients.height, "genes": found.n_genes}
        work.report(check, *(Problem(work.cohort, note) for note in found.notes))
        work.write(GSEA_RESULTS, found.results.with_columns(resolution=chosen_resolution(work)))


def _composed(work: Work, measured: pl.DataFrame) -> tuple[pl.DataFrame, Floats]:
    compositions, least = work.read(HPC_COMPOSITIONS), work.study.biology.min_patients
    patients = measured.join(compositions, on="patient_id", how="semi", maintain_order="left")
    if patients.height < least:
        raise NotEstimableError(
            f"{patients.height} patients have both measurements and enough tiles, and the "
            f"analysis needs {least}. Check the table's ids, or lower biology.min_patients."
        )
    return patients, clr_of(patients, compositions, chosen_resolution(work))
