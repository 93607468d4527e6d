"""Answers on earlier clusterings, offered for today's. None is applied until it is confirmed."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import polars as pl

from hpc_assets.assessment.answers import Decision, Description, Entry, Log, standing
from hpc_assets.lake.releases import all_releases
from hpc_assets.lake.store import read_files
from hpc_assets.pipeline.hpcs.artefact_filter import TRAINING_TILE_ARTEFACTS
from hpc_assets.pipeline.hpcs.artefacts import ARTEFACT_CLUSTERS
from hpc_assets.pipeline.hpcs.mapping import HPC_MAPPING
from hpc_assets.pipeline.images.tiles import TRAINING_TILING
from hpc_assets.review.shown import Row, Shown

_LEAST_SHARE = 0.1
_MOST_OFFERS = 3


class Offer(NamedTuple):
    entry: Entry[Description]
    share_of_new: float
    share_of_old: float


class EarlierDecisions(NamedTuple):
    clustering: str
    n_dropped: int
    n_kept: int
    """Of a gallery's tiles, by the decision on the cluster that they were in."""


def offers(shown: Shown, hpc: int, described: Sequence[Entry[Description]]) -> list[Offer]:
    """Descriptions of the HPCs that this one's tiles were in, from the last clustering with any."""
    sources = shown.read(HPC_MAPPING).filter(
        pl.col("old_clustering") != shown.clustering,
        pl.col("share_of_new") >= _LEAST_SHARE,
        new_clustering=shown.clustering,
        new_hpc=hpc,
    )
    columns = ("old_clustering", "old_hpc", "share_of_new", "share_of_old")
    shares = {(name, old): rest for name, old, *rest in sources.select(columns).rows()}
    found = [
        Offer(entry, *shares[old])
        for entry in standing(described)
        if (old := (entry.answer.clustering, entry.answer.hpc)) in shares
    ]
    last = max(found, key=lambda offer: offer.entry.answer_id, default=None)
    of_last = (
        o for o in found if last and o.entry.answer.clustering == last.entry.answer.clustering
    )
    return sorted(of_last, key=lambda offer: -offer.share_of_new)[:_MOST_OFFERS]


def earlier_decisions(shown: Shown, log: Log, gallery: Sequence[Row]) -> EarlierDecisions | None:
    """From the newest kept release that has other clusters, and decisions on these very tiles."""
    return next((each for each in _by_release(shown, log, gallery) if any(each[1:])), None)


def _by_release(shown: Shown, log: Log, gallery: Sequence[Row]) -> Iterator[EarlierDecisions]:
    decided = {
        (entry.answer.clustering, entry.answer.cluster): entry.answer.is_dropped
        for entry in standing(log.of(Decision))
    }
    others = {name for name, _ in decided} - set(shown.read(ARTEFACT_CLUSTERS)["clustering"])
    lake = shown.served.lake
    for release in reversed(all_releases(lake) if others else []):
        commits = (c for c in release.commits.values() if c.address.fold is None)
        tables = {name: stored for c in commits for name, stored in c.tables.items()}
        if not (flags := tables.get(TRAINING_TILE_ARTEFACTS.name)) or not flags.files:
            continue
        name = lake.read(ARTEFACT_CLUSTERS, [tables[ARTEFACT_CLUSTERS.name]])["clustering"][0]
        if name in others:
            tiling = lake.read(TRAINING_TILING, [tables[TRAINING_TILING.name]])
            slides = dict(tiling.filter(status="done")["pack", "slide_id"].rows())
            verdicts = [
                decided.get((name, cluster))
                for tile in gallery
                if (file := flags.files.get(slides.get(tile["pack"], "")))
                for cluster in read_files([lake.root / file]).filter(tile_id=tile["tile_id"])[
                    "cluster"
                ]
            ]
            yield EarlierDecisions(name, verdicts.count(True), verdicts.count(False))
