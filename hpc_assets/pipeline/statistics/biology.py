"""HPCs against immune features and gene sets, in each cohort that has them."""

from dataclasses import replace

import polars as pl

from hpc_assets.errors import NotEstimableError, Problem
from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.hpcs.compositions import HPC_COMPOSITIONS, clr_of
from hpc_assets.pipeline.inputs.intake import PATIENTS
from hpc_assets.pipeline.inputs.omics import (
    EXPRESSION,
    EXPRESSION_GENES,
    GENE_SETS,
    IMMUNE_FEATURES,
    read_expression,
)
from hpc_assets.pipeline.models.cox import CHOSEN_RESOLUTION, chosen_resolution
from hpc_assets.survival.efron import Floats

_N_SITES = Column(
    "n_sites",
    "INTEGER",
    "Sites within which patients were compared. Patients without a site count as one more. It is "
    "1 if the cohort names fewer than two sites, and null in results from before the adjustment.",
).later()
IMMUNE_CORRELATIONS = Table(
    "immune_correlations",
    "Spearman's correlation of each HPC's CLR with each feature, adjusted for site.",
    (
        c.COHORT,
        *c.FINAL_HPC,
        Column("feature", "VARCHAR", "The feature, as the table names it."),
        Column("n", "INTEGER", "Patients with both a composition and a value."),
        Column(
            "rho",
            "DOUBLE",
            "The mean of the sites' own correlations, each weighted by its patients less one. It "
            "is null if `n_compared` is under `biology.min_patients`.",
            True,
        ),
        Column("p", "DOUBLE", "Two-sided p-value of `rho`, stratified by site.", True),
        Column("q", "DOUBLE", "Benjamini-Yekutieli over the cohort's whole matrix.", True),
        Column(
            "n_compared",
            "INTEGER",
            "Patients that `rho` rests on. It leaves out each site at which the HPC or the feature "
            "is constant, such as a site of one patient.",
        ).later(),
        _N_SITES,
        Column("rho_unadjusted", "DOUBLE", "The correlation if sites are ignored.").later(),
        Column(
            "q_unadjusted", "DOUBLE", "The paper's q: Benjamini-Hochberg, with sites ignored."
        ).later(),
    ),
    key=("cohort", "fold", "resolution", "hpc", "feature"),
)
_NES = Column("nes", "DOUBLE", "The score over the mean of its sign's null, permuting genes.", True)
_P = Column("p", "DOUBLE", "Its p-value; 0 means below 1 / permutations.", True)
GSEA_RESULTS = Table(
    "gsea_results",
    "Enrichment of each gene set among the genes that correlate with each HPC's CLR within site.",
    (
        c.COHORT,
        *c.FINAL_HPC,
        Column("gene_set", "VARCHAR", "The gene set."),
        Column("n_genes", "INTEGER", "Its genes that were measured."),
        Column("es", "DOUBLE", "Enrichment score. Above 0, the genes rise with the HPC."),
        _NES,
        _P,
        Column("q", "DOUBLE", "Its FDR, as in the paper. It overcalls co-expressed sets.", True),
        replace(
            _NES,
            name="nes_patient",
            description="The score over the mean of its sign's null, permuting patients in a site.",
        ),
        replace(_P, name="p_patient", description="Its p-value."),
        Column("q_patient", "DOUBLE", "Its FDR, from the pooled null. Trust this one.", True),
        Column("leading_edge", "VARCHAR", "The genes that make the score, joined by `;`.", True),
        Column(
            "n", "INTEGER", "Patients that the ranking rests on. A site's only patient is left out."
        ).later(),
        _N_SITES,
    ),
    key=("cohort", "fold", "resolution", "hpc", "gene_set"),
)


@Step(
    group="biology",
    writes=(IMMUNE_CORRELATIONS,),
    reads=(HPC_COMPOSITIONS, CHOSEN_RESOLUTION, IMMUNE_FEATURES, PATIENTS),
    partitioned_by=("cohort",),
    only_fold="all",
    settings=("biology.min_patients",),
    checks={"features_can_be_correlated": "Every feature varies within site, in enough patients."},
    version=3,
)
def immune_correlations(work: Work) -> None:
    """Spearman's correlation of each HPC with each immune feature, adjusted for site."""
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
        found = correlate(
            clr, values, names["feature"].to_list(), least, patients["site"].to_list()
        )
        work.report("features_can_be_correlated", *_uncorrelated(found, least))
        work.write(IMMUNE_CORRELATIONS, found.with_columns(resolution=chosen_resolution(work)))


@Step(
    group="biology",
    writes=(GSEA_RESULTS,),
    reads=(HPC_COMPOSITIONS, CHOSEN_RESOLUTION, EXPRESSION, EXPRESSION_GENES, GENE_SETS, PATIENTS),
    partitioned_by=("cohort",),
    only_fold="all",
    settings=("biology.min_patients", "biology.permutations", "biology.set_size", "seed"),
    checks={"gene_sets_can_be_tested": "There are enough patients, and genes of every set."},
    version=3,
)
def gsea_results(work: Work) -> None:
    """Gene set enrichment for each HPC within site, with FDRs from permuting genes and patients."""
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
            sites=patients["site"].to_list(),
            min_patients=settings.min_patients,
        )
        work.facts |= {"patients": found.n_patients, "genes": found.n_genes}
        work.report(check, *(Problem(work.cohort, note) for note in found.notes))
        results = found.results.with_columns(n=found.n_patients, n_sites=found.n_sites)
        work.write(GSEA_RESULTS, results.with_columns(resolution=chosen_resolution(work)))


def _uncorrelated(found: pl.DataFrame, least: int) -> list[Problem]:
    """Explain each feature that has no adjusted correlation with any HPC."""
    constant = f"No correlation: it is constant, or known for under {least} patients with tiles."
    by_site = (
        f"This feature has no correlation within site, because under {least} patients are at sites "
        "where it varies. Check the cohort's `site` column. `rho_unadjusted` ignores the sites."
    )
    counts = found.group_by("feature").agg(pl.count("rho", "rho_unadjusted")).sort("feature")
    return [
        Problem(row["feature"], by_site if row["rho_unadjusted"] else constant)
        for row in counts.filter(rho=0).iter_rows(named=True)
    ]


def _composed(work: Work, measured: pl.DataFrame) -> tuple[pl.DataFrame, Floats]:
    """Return the measured patients who have a composition, with their sites, and their CLRs."""
    compositions, least = work.read(HPC_COMPOSITIONS), work.study.biology.min_patients
    patients = measured.join(compositions, on="patient_id", how="semi", maintain_order="left")
    if patients.height < least:
        raise NotEstimableError(
            f"{patients.height} patients have both measurements and enough tiles, and the "
            f"analysis needs {least}. Check the table's ids, or lower biology.min_patients."
        )
    sites = work.read(PATIENTS).select("patient_id", "site")
    patients = patients.join(sites, on="patient_id", how="left", maintain_order="left")
    return patients, clr_of(patients, compositions, chosen_resolution(work))
