"""Choosing the commits that the catalog serves."""

from collections.abc import Mapping

from hpc_assets.lake.commit import Commit


def next_generation(heads: Mapping[str, Commit], served: Mapping[str, Commit]) -> dict[str, Commit]:
    """The latest commits that agree with each other, and otherwise those served so far.

    A new commit waits until everything that was built on its predecessor has caught up.
    """
    chosen, fallback = dict(heads), dict(served)
    while conflict := _first_conflict(chosen):
        reader, source = conflict
        if chosen[reader] != fallback.get(reader):
            to_revert = reader
        elif source in fallback and fallback[source].provides(chosen[reader].reads[source]):
            to_revert = source
        else:
            # What it was built on has lost its files.
            to_revert = reader
            del fallback[reader]
        if to_revert in fallback:
            chosen[to_revert] = fallback[to_revert]
        else:
            del chosen[to_revert]
    return chosen


def _first_conflict(commits: Mapping[str, Commit]) -> tuple[str, str] | None:
    for reader, commit in commits.items():
        for source, keys in commit.reads.items():
            if source not in commits or not commits[source].provides(keys):
                return reader, source
    return None
