"""People's decisions on artefact clusters, from the app and from a table."""

import polars as pl

from hpc_assets.assessment.answers import Decision, standing
from hpc_assets.errors import Problem
from hpc_assets.inputs.reviews import read_artefact_reviews
from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.pipeline.inputs.pins import PIN_CHECK, REFIT, pin
from hpc_assets.pipeline.inputs.training_set import TRAINING_SET
from hpc_assets.pipeline.reviews.journal import read_log

CLUSTER = Column("cluster", "INTEGER", "Cluster of the artefact pass, from 0. It is not an HPC.")
CLUSTERING = Column("clustering", "VARCHAR", "Names this clustering, to which a decision is tied.")
IS_DROPPED = Column("is_dropped", "BOOLEAN", "The cluster's tiles get no HPC.")
REVIEWER = Column("reviewer", "VARCHAR", "Who decided, if a person did and is named.", True)

ARTEFACT_REVIEWS = Table(
    "artefact_reviews",
    "People's decisions on artefact clusters, as pinned.",
    (CLUSTERING, CLUSTER, IS_DROPPED, REVIEWER),
    key=("clustering", "cluster"),
)


@Step(
    group="fit",
    writes=(ARTEFACT_REVIEWS,),
    after=(TRAINING_SET,),
    checks=PIN_CHECK,
    always_runs=True,
)
def artefact_reviews(work: Work) -> None:
    """People's decisions on artefact clusters. Only a refit applies new ones."""
    made = (entry.answer for entry in standing(read_log(work.lake.root).of(Decision)))
    rows = [(each.clustering, each.cluster, each.is_dropped, each.assessor) for each in made]
    decisions = ARTEFACT_REVIEWS.from_rows(rows)
    if source := work.study.artefact_reviews:
        both = pl.concat([read_artefact_reviews(source), decisions])
        decisions = both.unique(ARTEFACT_REVIEWS.key, keep="first")
    pin(work, ARTEFACT_REVIEWS, decisions)


def reviews_of(work: Work, clusters: pl.DataFrame) -> pl.DataFrame:
    reviews, name = work.read(ARTEFACT_REVIEWS), clusters["clustering"][0]
    strays = reviews.join(clusters, on=["clustering", "cluster"], how="anti")
    if name in reviews["clustering"]:
        # Decisions are kept for ever, and those on earlier clusterings have now been made again.
        strays = strays.filter(clustering=name)
    for (clustering,), part in strays.group_by("clustering", maintain_order=True):
        cause = (
            f"it has no cluster {part['cluster'][0]}"
            if clustering == name
            else f"the tiles were since clustered afresh, as {name}"
        )
        message = (
            f"{part.height} decisions are not applied, because {cause}. Decide again in "
            f"`hpc review`, which shows the earlier decisions, or correct the table. {REFIT}."
        )
        work.report("reviews_are_applied", Problem(str(clustering), message))
    return reviews
