"""The reviews as assets, so that the plots and the report follow them."""

import polars as pl

from hpc_assets.errors import Problem
from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.lake.store import Lake
from hpc_assets.pipeline.hpcs.atlas import ATLAS
from hpc_assets.pipeline.hpcs.clustering_id import clustering_id
from hpc_assets.pipeline.hpcs.maps import PAGA, SUPER_CLUSTERS
from hpc_assets.pipeline.inputs.intake import COHORTS
from hpc_assets.pipeline.models.cox import CHOSEN_RESOLUTION, chosen_resolution
from hpc_assets.pipeline.reviews import tables as t
from hpc_assets.pipeline.reviews.journal import read_log
from hpc_assets.pipeline.reviews.tabulating import tabulate

_CHECK = "labels_are_of_these_hpcs"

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
REPORTED = (
    *(HPC_REVIEW, t.HPC_LABELS, t.HPC_TISSUES, t.HPC_AGREEMENT, t.ASSESSOR_AGREEMENT),
    *(t.ODD_ONE_OUT_RESULTS, t.ODD_ONE_OUT_CONFUSION, t.ODD_ONE_OUT_COHORTS),
)


def _tables(lake: Lake) -> dict[Table, pl.DataFrame]:
    return tabulate(read_log(lake.root))


@Step(group="reviews", writes=t.REVIEW_TABLES, after=(COHORTS,), always_runs=True, live=_tables)
def reviews(work: Work) -> None:
    """All that people have answered in `hpc review`, with labels, agreement and test results."""
    for table, frame in _tables(work.lake).items():
        work.write(table, frame)


@Step(
    group="reviews",
    writes=(HPC_REVIEW,),
    reads=(ATLAS, CHOSEN_RESOLUTION, PAGA, SUPER_CLUSTERS, *REPORTED[1:]),
    only_fold="all",
    # Their order decides the colours of the pies.
    settings=("review.tissues",),
    checks={_CHECK: "Descriptions of earlier HPCs have been confirmed for these."},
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
