"""What stands for each HPC: the consensus or, until there is one, its assessors' mean."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from hpc_assets.assessment.answers import Description, Entry, standing
from hpc_assets.assessment.labels import mean_shares, proposed_label


class Pooled(NamedTuple):
    label: str
    super_cluster: str | None
    notes: str | None
    is_consensus: bool
    n_assessors: int
    shares: dict[str, float]


def by_hpc(entries: Sequence[Entry[Description]]) -> dict[tuple[str, int], list[Description]]:
    """Those that stand, by clustering and HPC."""
    found = defaultdict(list)
    for entry in standing(entries):
        found[entry.answer.clustering, entry.answer.hpc].append(entry.answer)
    return dict(found)


def pool(described: Sequence[Description]) -> Pooled:
    """A label that was typed stands if every assessor has it, and a super-cluster if most do."""
    own = [each for each in described if each.kind == "description"]
    used = [each for each in described if each.kind == "consensus"] or own
    shares, labels = mean_shares([each.shares for each in used]), {d.short_label for d in used}
    group, votes = Counter(each.super_cluster for each in used).most_common(1)[0]
    return Pooled(
        label=labels.pop() if len(labels) == 1 else proposed_label(shares),
        super_cluster=group if group and votes > len(used) / 2 else None,
        notes="\n".join(dict.fromkeys(each.notes for each in used if each.notes)) or None,
        is_consensus=used is not own,
        n_assessors=len(own),
        shares=shares,
    )


def labels_of(entries: Sequence[Entry[Description]]) -> dict[int, str]:
    """By HPC, for the entries of one clustering."""
    return {hpc: pool(described).label for (_, hpc), described in by_hpc(entries).items()}
