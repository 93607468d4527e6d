"""Choosing the commits that the catalog serves."""

from collections.abc import Mapping

from hpc_assets.lake.commit import Commit


def next_generation(heads: Mapping[str, Commit], served: Mapping[str, Commit]) -> dict[str, Commit]:
    """The latest commits that agree with each other, and otherwise those served so far.

    A new commit waits until everything that was built on its predecessor has caught up.
    """
    chosen = dict(heads)
    # The served commits agree with each other, so each turn reverts a new one and the loop ends.
    while conflict := _first_conflict(chosen):
        reader, source = conflict
        to_revert = source if chosen[reader] == served.get(reader) else reader
        if to_revert in served:
            chosen[to_revert] = served[to_revert]
        else:
            del chosen[to_revert]
    return chosen


def _first_conflict(commits: Mapping[str, Commit]) -> tuple[str, str] | None:
    for reader, commit in commits.items():
        for source, keys in commit.reads.items():
            if source not in commits or not commits[source].provides(keys):
                return reader, source
    return None
