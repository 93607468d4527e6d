"""Gene set enrichment of each HPC's correlations with expression, within site."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hpc_assets.biology.gene_null import gene_null, significance
from hpc_assets.biology.genes import counted, match_sets, rank_genes
from hpc_assets.biology.patient_null import (
    GeneCorrelations,
    PooledNull,
    patient_orders,
    permuted_scores,
)
from hpc_assets.biology.prerank import prerank
from hpc_assets.biology.ranks import ranks_within_site, site_numbers
from hpc_assets.biology.running_sum import EnrichmentScores
from hpc_assets.errors import NotEstimableError
from hpc_assets.progress import progress
from hpc_assets.threads import thread_pool

_FEWEST_PATIENTS = 3
_HPCS_TOGETHER = 8
"""These share the sorting of each permutation of the genes, and their nulls are held at once."""
_ORDERS_PER_JOB = 128


@dataclass(frozen=True)
class Enrichment:
    results: pl.DataFrame
    """A row for each HPC that varies and each gene set of a usable size."""
    n_genes: int
    """Genes in each ranking."""
    n_patients: int
    """Patients that the rankings rest on."""
    n_sites: int
    """Sites that those patients were ranked and permuted within. With 1, nothing was adjusted."""
    notes: list[str]
    """What was left out, and why."""


def enrich(
    clr: NDArray[np.floating],
    expression: NDArray[np.float32],
    genes: Sequence[str],
    sets: Mapping[str, Sequence[str]],
    *,
    permutations: int,
    set_size: tuple[int, int],
    seed: int,
    sites: Sequence[str | None] | None = None,
    min_patients: int = _FEWEST_PATIENTS,
) -> Enrichment:
    """Takes (patients, HPCs) and (patients, genes), scaled for library size, NaN where missing.

    `nes`, `p` and `q` come from permuting genes, and their `_patient` namesakes from permuting
    patients. `q` is a false discovery rate within the HPC; `q_patient` is one over all
    HPCs, since they are read together.

    Patients are both ranked and permuted within site. The scores and both nulls therefore ignore
    all that only differs between sites.
    """
    if expression.shape != (len(clr), len(genes)) or not np.isfinite(clr).all():
        raise ValueError("Each patient needs a finite composition and a column for each gene.")
    is_measured = np.any(~np.isnan(expression), axis=1)
    rows, site_of = _comparable(is_measured, sites, max(min_patients, _FEWEST_PATIENTS))
    rng = np.random.default_rng(seed)
    ranked = rank_genes(expression[rows], genes, site_of, rng)
    matched = match_sets(ranked.symbols, sets, set_size)
    hpc_ranks = ranks_within_site(clr[rows], site_of)
    order = _own_order(site_of, hpc_ranks, ranked.ranks)
    site_of, hpc_ranks, gene_ranks = site_of[order], hpc_ranks[order], ranked.ranks[order]
    hpcs = _varying_hpcs(hpc_ranks)

    correlations = GeneCorrelations(gene_ranks)
    gene_seed = int(rng.integers(2**31))
    orders = patient_orders(site_of, permutations, rng)
    scores = EnrichmentScores([*matched.members.values()], len(ranked.symbols))
    rho = correlations(hpc_ranks.T[hpcs])
    jobs = np.array_split(orders, -(-len(orders) // _ORDERS_PER_JOB))
    pooled, frames = PooledNull(), []
    with thread_pool() as pool:
        by_gene = zip(
            hpcs, rho, _gene_nulls(rho, scores, permutations, gene_seed, pool), strict=True
        )
        for hpc, ranking, null in progress(by_gene, len(hpcs), "GSEA, HPCs"):
            found = prerank(ranking, ranked.symbols, matched.members)
            nes, p, q = significance(found["es"].to_numpy(), null)
            found = found.with_columns(hpc=pl.lit(hpc, pl.Int32), nes=nes, p=p, q=q)
            of_orders = partial(permuted_scores, hpc_ranks[:, hpc], correlations, scores)
            nes, p = pooled.add(np.concatenate([*pool.map(of_orders, jobs)]))
            frames.append(found.with_columns(nes_patient=nes, p_patient=p))
    results = pl.concat(frames)
    results = results.with_columns(q_patient=pooled.q_values(results["nes_patient"].to_numpy()))

    notes = [*ranked.notes, *matched.notes]
    if not is_measured.all():
        notes.append(f"Patients left out for having no expression: {(~is_measured).sum():,}.")
    if alone := is_measured.sum() - len(rows):
        notes.append(f"Patients left out as the only one of their site with expression: {alone:,}.")
    if constant := [str(hpc) for hpc in range(clr.shape[1]) if hpc not in hpcs]:
        notes.append(counted("HPCs left out as constant", constant))
    return Enrichment(
        results=results.select("hpc", pl.exclude("hpc", "leading_edge"), "leading_edge"),
        n_genes=len(ranked.symbols),
        n_patients=len(rows),
        n_sites=len(np.unique(site_of)),
        notes=notes,
    )


def _gene_nulls(
    rho: NDArray[np.float32], scores: EnrichmentScores, permutations: int, seed: int, pool: Executor
) -> Iterator[NDArray[np.float64]]:
    for start in range(0, len(rho), _HPCS_TOGETHER):
        yield from gene_null(rho[start : start + _HPCS_TOGETHER], scores, permutations, seed, pool)


def _comparable(
    is_measured: NDArray[np.bool_], sites: Sequence[str | None] | None, least: int
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the rows and site numbers of the measured patients who share a site with another."""
    rows = np.flatnonzero(is_measured)
    if len(rows) < least:
        raise NotEstimableError(
            f"Ranking genes needs {least} patients with both a composition and expression, not "
            f"{len(rows)}. Check that the table names the same patients as the slides."
        )
    site_of = site_numbers(sites and np.array(sites, object)[is_measured].tolist(), len(rows))
    is_shared = np.bincount(site_of)[site_of] > 1
    if is_shared.sum() < least:
        raise NotEstimableError(
            f"GSEA compares patients within site, and needs {least} who share their site with "
            f"another. Of the {len(rows)} with expression, {is_shared.sum()} do. Check the "
            "cohort's `site` column, or lower biology.min_patients."
        )
    return rows[is_shared], site_of[is_shared]


def _own_order(
    sites: NDArray[np.intp], hpc_ranks: NDArray[np.float32], gene_ranks: NDArray[np.float32]
) -> list[int]:
    """Sort the patients by their data, so that a seed pairs them alike in any input order."""
    return sorted(
        range(len(sites)),
        key=lambda row: (sites[row], gene_ranks[row].tobytes(), hpc_ranks[row].tobytes()),
    )


def _varying_hpcs(hpc_ranks: NDArray[np.float32]) -> list[int]:
    hpcs = [int(hpc) for hpc in np.flatnonzero(hpc_ranks.any(axis=0))]
    if not hpcs:
        raise NotEstimableError(
            "Genes cannot be ranked, because each site's patients with expression all have the "
            "same composition. Check that the atlas has more than one HPC, or raise its resolution."
        )
    return hpcs
