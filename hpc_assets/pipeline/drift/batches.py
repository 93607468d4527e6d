"""The slides that first arrived in one run."""

from hpc_assets.lake.files import digest
from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.lake.withdrawals import read_register
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.images.tiles import SLIDE_TILING
from hpc_assets.progress import log

BATCH = Column("batch", "INTEGER", "Slides first tiled in one run. Each cohort counts from 1.")

SLIDE_BATCHES = Table(
    "slide_batches",
    "The batch of each tiled slide. A renamed slide keeps its batch, and a replaced one is new.",
    (c.COHORT, c.SLIDE_ID, BATCH),
    key=("cohort", "slide_id"),
)
BATCH_HISTORY = Table(
    "batch_history",
    "Every slide that has had a batch, in case it leaves and returns.",
    (c.COHORT, Column("fingerprint", "VARCHAR", "A digest of the slide's SHA-256."), BATCH),
    key=("cohort", "fingerprint"),
)


@Step(
    group="apply",
    writes=(SLIDE_BATCHES, BATCH_HISTORY),
    reads=(SLIDE_TILING,),
    partitioned_by=("cohort",),
    always_runs=True,
)
def slide_batches(work: Work) -> None:
    """Numbers the batches in order of arrival."""
    register = read_register(work.lake)
    known = {key: n for key, n in _history(work).items() if not register.has_fingerprint(key)}
    newest = max(known.values(), default=0) + 1
    tiled = work.read(SLIDE_TILING).filter(status="done").select("slide_id", "sha256")
    rows = [
        (work.cohort, slide_id, known.setdefault(digest(sha256), newest))
        for slide_id, sha256 in tiled.rows()
    ]
    work.write(SLIDE_BATCHES, SLIDE_BATCHES.from_rows(rows))
    work.write(BATCH_HISTORY, BATCH_HISTORY.from_rows([(work.cohort, *r) for r in known.items()]))


def _history(work: Work) -> dict[str, int]:
    if work.previous is None:
        return {}
    stored = [work.previous.tables[BATCH_HISTORY.name]]
    if gone := [path for path in work.lake.paths(stored) if not path.exists()]:
        log.warning(f"{gone[0]} is gone, so all slides of {work.cohort} become batch 1.")
        return {}
    return dict(work.lake.read(BATCH_HISTORY, stored).select("fingerprint", "batch").rows())
