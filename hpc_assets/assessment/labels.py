"""An HPC's short label, by the rule of Liu et al."""

from collections import Counter
from collections.abc import Mapping, Sequence

DOMINANT_SHARE = 0.7


def ranked(shares: Mapping[str, float]) -> list[str]:
    """Ties go by name, so that the order of a form or a spreadsheet decides nothing."""
    return sorted((t for t in shares if shares[t]), key=lambda t: (-round(shares[t], 9), t))


def proposed_label(shares: Mapping[str, float]) -> str:
    """The one tissue with 70% or more, or else the top two."""
    tissues = ranked(shares)
    is_dominant = bool(tissues) and round(shares[tissues[0]], 9) >= DOMINANT_SHARE
    return " \N{EN DASH} ".join(tissues[: 1 if is_dominant else 2])


def mean_shares(described: Sequence[Mapping[str, float]]) -> dict[str, float]:
    totals: Counter[str] = Counter()
    for shares in described:
        totals.update(shares)
    return {tissue: total / len(described) for tissue, total in totals.items()}
