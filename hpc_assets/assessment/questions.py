"""The odd-one-out test's questions: three rows of five tiles, of which two rows are one HPC."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

ROWS, TILES_IN_ROW = 3, 5
CHANCE = 1 / ROWS

Tile = TypeVar("Tile")


class Question(NamedTuple, Generic[Tile]):
    number: int
    hpc: int
    odd_hpc: int
    odd_row: int
    rows: list[list[Tile]]


@dataclass(frozen=True)
class OddOneOut(Generic[Tile]):
    """Every round asks once about each HPC, in a new order, so stopping early favours none."""

    tiles: Sequence[Mapping[str, Sequence[Tile]]]
    """By HPC, and then by patient."""
    rounds: int
    seed: int

    def hpcs(self) -> list[int]:
        """Those that can be asked about, with no patient twice in a question."""
        return [hpc for hpc in range(len(self.tiles)) if self._others(hpc)]

    def numbers(self) -> Iterator[int]:
        """A number keeps its HPC, whichever HPCs new slides make it possible to ask about."""
        count, possible = len(self.tiles), set(self.hpcs())
        for round_ in range(self.rounds):
            order = self._order(round_)
            yield from (round_ * count + at for at in range(count) if order[at] in possible)

    def has(self, number: int) -> bool:
        return number < self.rounds * len(self.tiles) and bool(self._others(self._hpc(number)))

    def question(self, number: int) -> Question[Tile]:
        hpc, rng = self._hpc(number), np.random.default_rng([self.seed, 1, number])
        odd_row, odd_hpc = int(rng.integers(ROWS)), int(rng.choice(self._others(hpc)))
        own, odd = (_shuffled(sorted(self.tiles[each]), rng) for each in (hpc, odd_hpc))
        # The odd row takes no more of this HPC's patients than it can spare.
        spare = set(own[2 * TILES_IN_ROW :]) | (set(odd) - set(own))
        in_odd = [patient for patient in odd if patient in spare][:TILES_IN_ROW]
        in_odd += [patient for patient in odd if patient not in spare][: TILES_IN_ROW - len(in_odd)]
        in_own = [patient for patient in own if patient not in in_odd]
        rows = [(hpc, in_own[at : at + TILES_IN_ROW]) for at in (0, TILES_IN_ROW)]
        rows.insert(odd_row, (odd_hpc, in_odd))
        tiles = [[_shuffled(self.tiles[of][each], rng)[0] for each in row] for of, row in rows]
        return Question(number, hpc, odd_hpc, odd_row, tiles)

    def _hpc(self, number: int) -> int:
        round_, place = divmod(number, len(self.tiles))
        return self._order(round_)[place]

    def _order(self, round_: int) -> list[int]:
        return _shuffled(range(len(self.tiles)), np.random.default_rng([self.seed, 0, round_]))

    def _others(self, hpc: int) -> list[int]:
        own = self.tiles[hpc].keys()
        return [
            other
            for other, theirs in enumerate(self.tiles)
            if other != hpc
            and len(own) >= 2 * TILES_IN_ROW
            and len(theirs) >= TILES_IN_ROW
            and (len(own) >= ROWS * TILES_IN_ROW or len(own | theirs.keys()) >= ROWS * TILES_IN_ROW)
        ]


_Item = TypeVar("_Item")


def _shuffled(items: Sequence[_Item], rng: np.random.Generator) -> list[_Item]:
    return [items[at] for at in rng.permutation(len(items)).tolist()]
