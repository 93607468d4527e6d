"""Every table of the reviews, from the answers alone."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import polars as pl

from hpc_assets.assessment.agreement import krippendorff_alpha, main_tissue, overlap
from hpc_assets.assessment.answers import (
    Answer,
    Decision,
    Description,
    Entry,
    Guess,
    Log,
    standing,
)
from hpc_assets.assessment.pooling import by_hpc, pool
from hpc_assets.assessment.success import cohort_agreement, confusions, success_rates
from hpc_assets.lake.schema import Table
from hpc_assets.pipeline.reviews import tables as t

_Rows = Iterator[tuple[Table, Sequence[object]]]


def tabulate(log: Log) -> dict[Table, pl.DataFrame]:
    rows: dict[Table, list[Sequence[object]]] = {table: [] for table in t.REVIEW_TABLES}
    described = log.of(Description)
    for part in (_answers(log), _labels(described), _agreement(described)):
        for table, row in part:
            rows[table].append(row)
    frames = {table: table.from_rows(own) for table, own in rows.items()}
    if (guesses := frames[t.ODD_ONE_OUT_ANSWERS]).height:
        rates = success_rates(guesses)
        results = (rates, confusions(guesses), cohort_agreement(rates))
        frames |= {each: each.conform(f) for each, f in zip(t.OF_TEST[1:], results, strict=True)}
    return frames


def _answers(log: Log) -> _Rows:
    entries = list(log.entries.values())
    latest = {entry.answer_id for entry in standing(entries)}
    for entry in entries:
        a: Answer = entry.answer
        who, stands = (entry.answer_id, a.assessor, entry.answered_at), entry.answer_id in latest
        yield t.REVIEWS, (*who, a.kind, a.clustering, a.model_dump_json())
        if isinstance(a, Decision):
            yield t.ARTEFACT_DECISIONS, (*who, a.clustering, a.cluster, a.is_dropped, stands)
        elif isinstance(a, Description):
            texts = (a.short_label, a.super_cluster or None, a.notes or None)
            flags = (a.kind == "consensus", a.confirms, entry.is_blind, stands)
            yield t.HPC_DESCRIPTIONS, (*who, a.clustering, a.hpc, *texts, *flags)
            yield from ((t.DESCRIBED_TISSUES, (entry.answer_id, *s)) for s in a.shares.items())
        elif isinstance(a, Guess):
            asked = (a.clustering, a.cohort, a.question, a.hpc, a.odd_hpc)
            yield t.ODD_ONE_OUT_ANSWERS, (*who, *asked, a.is_right, a.seconds, entry.is_blind)


def _labels(described: Sequence[Entry[Description]]) -> _Rows:
    for hpc, descriptions in by_hpc(described).items():
        pooled = pool(descriptions)
        yield t.HPC_LABELS, (*hpc, *pooled[:-1])
        yield from ((t.HPC_TISSUES, (*hpc, *share)) for share in pooled.shares.items())


def _agreement(described: Sequence[Entry[Description]]) -> _Rows:
    """What was written after seeing the others would flatter it."""
    blind = [entry for entry in described if entry.is_blind and entry.answer.kind == "description"]
    compared: dict[str, list[list[Description]]] = defaultdict(list)
    for (clustering, hpc), descriptions in sorted(by_hpc(blind).items()):
        if len(descriptions) > 1:
            compared[clustering].append(descriptions)
            shares = [each.shares for each in descriptions]
            is_alike = all(main_tissue(each) == main_tissue(shares[0]) for each in shares)
            yield t.HPC_AGREEMENT, (clustering, hpc, len(shares), overlap(shares), is_alike)
    for clustering, hpcs in compared.items():
        assessors = {each.assessor for descriptions in hpcs for each in descriptions}
        units = [[each.shares for each in descriptions] for descriptions in hpcs]
        mains = [list(map(main_tissue, unit)) for unit in units]
        alphas = krippendorff_alpha(units), krippendorff_alpha(mains)
        yield t.ASSESSOR_AGREEMENT, (clustering, len(assessors), len(hpcs), *alphas)
