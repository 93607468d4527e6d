"""The genes and gene sets that GSEA can use, in an order that owes nothing to the files."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hpc_assets.biology.ranks import ranks_within_site
from hpc_assets.errors import NotEstimableError

_LEAST_SHARE_MEASURED = 0.5
_FEW_MATCHES = 0.1
_EXAMPLES = 3


@dataclass(frozen=True)
class RankedGenes:
    symbols: list[str]
    ranks: NDArray[np.float32]
    """Centred ranks within site, of shape (patients, genes)."""
    notes: list[str]


@dataclass(frozen=True)
class MatchedSets:
    members: dict[str, NDArray[np.intp]]
    """Each set's columns of the ranks, with the sets in order of name."""
    notes: list[str]


def rank_genes(
    expression: NDArray[np.float32],
    genes: Sequence[str],
    sites: NDArray[np.intp],
    rng: np.random.Generator,
) -> RankedGenes:
    """Ranks each site's patients by each usable gene, and shuffles the genes.

    Tied correlations keep this order. The alphabet would put families such as COL or RPL side by
    side, and so favour their sets.
    """
    symbols, values = _one_column_per_symbol(expression, genes)
    ranks = ranks_within_site(values, sites)
    measured = (~np.isnan(values)).mean(axis=0)
    is_scarce = measured < _LEAST_SHARE_MEASURED
    is_constant = ~is_scarce & ~ranks.any(axis=0)
    is_used = ~is_scarce & ~is_constant
    constant = "constant within every site" if np.ptp(sites) else "constant"
    if is_used.sum() < 2:
        raise NotEstimableError(
            f"Too few genes to rank: of {len(symbols):,}, {is_constant.sum():,} are {constant} and "
            f"{is_scarce.sum():,} are missing in most patients. Check the expression table."
        )
    remarks = {
        "Genes left out as missing in most patients": is_scarce,
        f"Genes left out as {constant}": is_constant,
        "Genes whose missing values take the middle rank": is_used & (measured < 1),
    }
    notes = [
        counted(remark, [symbols[column] for column in np.flatnonzero(is_meant)])
        for remark, is_meant in remarks.items()
        if is_meant.any()
    ]
    if repeats := len(genes) - len(symbols):
        notes.append(f"Genes averaged with another of the same symbol: {repeats:,}.")
    order = rng.permutation(np.flatnonzero(is_used))
    return RankedGenes([symbols[column] for column in order], ranks[:, order], notes)


def match_sets(
    symbols: Sequence[str], sets: Mapping[str, Sequence[str]], set_size: tuple[int, int]
) -> MatchedSets:
    column_of = {_key(symbol): column for column, symbol in enumerate(symbols)}
    keys = {name: {_key(gene) for gene in sets[name]} for name in sorted(sets)}
    found = {name: sorted(column_of[k] for k in keys[name] if k in column_of) for name in keys}
    # A set of all the genes has no others to stand out from.
    least, most = max(set_size[0], 1), min(set_size[1], len(symbols) - 1)
    members = {name: np.array(at) for name, at in found.items() if least <= len(at) <= most}

    wanted = {key for members_keys in keys.values() for key in members_keys}
    matches = len(wanted & column_of.keys())
    notes = []
    if matches < _FEW_MATCHES * min(len(wanted), len(symbols)):
        notes.append(
            f"Only {matches:,} of the {len(wanted):,} genes in the gene sets are in the expression "
            f"table. The table has {_examples(sorted(symbols))}; the sets have "
            f"{_examples(sorted(wanted))}. Name the genes the same way in both, such as by symbol."
        )
    if not members:
        sizes = [len(columns) for columns in found.values()] or [0]
        raise NotEstimableError(
            notes[0]
            if notes
            else f"No gene set has {set_size[0]} to {set_size[1]} of the {len(symbols):,} ranked "
            f"genes and leaves some out: the sets have {min(sizes)} to {max(sizes)}. Change "
            "`set_size`, or give a table of all measured genes."
        )
    if left_out := [name for name in found if name not in members]:
        remark = f"Gene sets left out for not having {least} to {most} ranked genes"
        notes.append(counted(remark, left_out))
    return MatchedSets(members, notes)


def counted(remark: str, names: Sequence[str]) -> str:
    return f"{remark}: {len(names):,} ({_examples(names)})."


def _examples(names: Sequence[str]) -> str:
    return ", ".join(names[:_EXAMPLES]) + (", ..." if len(names) > _EXAMPLES else "")


def _key(symbol: str) -> str:
    return symbol.strip().upper()


def _one_column_per_symbol(
    expression: NDArray[np.float32], genes: Iterable[str]
) -> tuple[list[str], NDArray[np.float32]]:
    """Sorts the genes by symbol, and averages those that share one."""
    by_key = defaultdict(list)
    for column, gene in enumerate(genes):
        by_key[_key(gene)].append((gene, column))
    groups = [sorted(by_key[key]) for key in sorted(by_key)]
    values = expression[:, [group[0][1] for group in groups]]
    for at, group in enumerate(groups):
        if len(group) > 1:
            # Sorted, so that the sum rounds alike however the file orders the copies.
            copies = np.sort(expression[:, [column for _, column in group]], axis=1)
            known = (~np.isnan(copies)).sum(axis=1)
            values[:, at] = np.nansum(copies, axis=1) / np.where(known > 0, known, np.nan)
    return [group[0][0] for group in groups], values
