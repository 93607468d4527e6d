"""The reviews as assets, so that the plots and the report follow them."""

from collections.abc import Iterator

import polars as pl

from hpc_assets.assessment.success import NEIGHBOURS_FROM, mistakes_by_relation, related_pairs
from hpc_assets.errors import Problem
from hpc_assets.inputs.spelling import folded
from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.lake.store import Lake
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.hpcs.atlas import ATLAS
from hpc_assets.pipeline.hpcs.clustering_id import clustering_id
from hpc_assets.pipeline.hpcs.maps import PAGA, SUPER_CLUSTERS
from hpc_assets.pipeline.inputs.intake import COHORTS
from hpc_assets.pipeline.models.cox import CHOSEN_RESOLUTION, chosen_resolution
from hpc_assets.pipeline.reviews import tables as t
from hpc_assets.pipeline.reviews.journal import read_log
from hpc_assets.pipeline.reviews.tabulating import tabulate
from hpc_assets.report.figures.colours import super_cluster_name

_CHECK = "labels_are_of_these_hpcs"


def _mistakes(prefix: str, kind: str) -> tuple[Column, ...]:
    interval = f"end of the exact 95% interval of `{prefix}error_rate`."
    return (
        Column(f"{prefix}n_pairs", "INTEGER", f"Pairs of {kind} HPCs that were asked about."),
        Column(f"{prefix}n_questions", "INTEGER", f"Questions answered about {kind} HPCs."),
        Column(f"{prefix}n_wrong", "INTEGER", f"Wrong answers about {kind} HPCs."),
        Column(
            f"{prefix}error_rate",
            "DOUBLE",
            f"Share of the answers about {kind} HPCs that were wrong. Guessing gives 2/3.",
            True,
        ),
        Column(f"{prefix}low", "DOUBLE", f"Lower {interval}", True),
        Column(f"{prefix}high", "DOUBLE", f"Upper {interval}", True),
    )


HPC_REVIEW = Table(
    "hpc_review",
    "How far the description of the reported HPCs had come at the last run.",
    (
        Column("clustering", "VARCHAR", "Names the reported HPCs."),
        Column("n_hpcs", "INTEGER", "Their number."),
        Column("n_labelled", "INTEGER", "Those with a label."),
        Column("n_consensus", "INTEGER", "Those with a consensus."),
    ),
    key=("clustering",),
)
ODD_ONE_OUT_RELATIONS = Table(
    "odd_one_out_relations",
    "Whether assessors made more mistakes in the odd-one-out test when its two HPCs were related. "
    "It pools all assessors' answers, as they stood at the last run.",
    (
        c.FINAL_FOLD,
        c.RESOLUTION,
        c.COHORT,
        Column(
            "relation",
            "VARCHAR",
            f"`paga_neighbours`: the HPCs' connectivity is at least {NEIGHBOURS_FROM}. "
            "`same_super_cluster`: they share a super-cluster, as described or else as proposed.",
        ),
        *_mistakes("", "related"),
        *_mistakes("other_", "unrelated"),
        Column(
            "p",
            "DOUBLE",
            "One-sided Mantel test that related HPCs are confused more often. It is null unless "
            "both kinds of pair were asked about.",
            True,
        ),
    ),
    key=("fold", "resolution", "cohort", "relation"),
)
_ANSWERS = (
    *(t.HPC_LABELS, t.HPC_TISSUES, t.HPC_AGREEMENT, t.ASSESSOR_AGREEMENT),
    *(t.ODD_ONE_OUT_RESULTS, t.ODD_ONE_OUT_CONFUSION, t.ODD_ONE_OUT_COHORTS),
)
REPORTED = (HPC_REVIEW, ODD_ONE_OUT_RELATIONS, *_ANSWERS)


def _tables(lake: Lake) -> dict[Table, pl.DataFrame]:
    return tabulate(read_log(lake.root))


@Step(group="reviews", writes=t.REVIEW_TABLES, after=(COHORTS,), always_runs=True, live=_tables)
def reviews(work: Work) -> None:
    """All that people have answered in `hpc review`, with labels, agreement and test results."""
    for table, frame in _tables(work.lake).items():
        work.write(table, frame)


@Step(
    group="reviews",
    writes=(HPC_REVIEW, ODD_ONE_OUT_RELATIONS),
    reads=(ATLAS, CHOSEN_RESOLUTION, PAGA, SUPER_CLUSTERS, *_ANSWERS),
    only_fold="all",
    # The tissues' order decides the colours of the pies.
    settings=("review.tissues", "seed"),
    checks={_CHECK: "Descriptions of earlier HPCs have been confirmed for these."},
    version=2,
)
def hpc_review(work: Work) -> None:
    """The reported HPCs as people described them, and how well they tell them apart."""
    clustering, labels = clustering_id(work), work.read(t.HPC_LABELS)
    own = labels.filter(clustering=clustering)
    if labels.height and own.is_empty():
        message = (
            "The HPCs were found afresh, so the labels of earlier ones are not used. `hpc review` "
            "offers each for its best match, to be confirmed."
        )
        work.report(_CHECK, Problem(clustering, message))
    count = work.read(ATLAS).filter(pl.col("resolution") == chosen_resolution(work)).height
    row = (clustering, count, own.height, own["is_consensus"].sum())
    work.write(HPC_REVIEW, HPC_REVIEW.from_rows([row]))
    work.write_parts(ODD_ONE_OUT_RELATIONS, _relations(work, clustering, own))


def _relations(work: Work, clustering: str, labels: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Yield each row of `odd_one_out_relations`. The super-clusters are those of the report."""
    proposed = work.read(SUPER_CLUSTERS)["hpc", "super_cluster"].rows()
    names = {hpc: super_cluster_name(number) for hpc, number in proposed}
    names |= dict(labels["hpc", "super_cluster"].drop_nulls().rows())
    relations = related_pairs(work.read(PAGA), {hpc: folded(name) for hpc, name in names.items()})
    confused = work.read(t.ODD_ONE_OUT_CONFUSION).filter(clustering=clustering)
    for (cohort,), pairs in confused.group_by("cohort"):
        for relation, related in relations.items():
            key = {"resolution": chosen_resolution(work), "cohort": cohort, "relation": relation}
            yield pl.DataFrame([key | mistakes_by_relation(pairs, related, work.study.seed)])
