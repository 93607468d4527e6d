"""Patient folds, balanced on event, stage and survival time, and on subtype where it is given."""

from collections.abc import Mapping
from itertools import combinations

import numpy as np
import polars as pl
from numpy.typing import NDArray

Integers = NDArray[np.intp]

_QUINTILES = (0.2, 0.4, 0.6, 0.8)


def assign_folds(
    patients: pl.DataFrame, count: int, seed: int, kept: Mapping[str, str]
) -> dict[str, str]:
    """A fold, "0" to "count - 1", for each row of `patient_id`, `stage`, `time_days` and `event`.

    Patients in `kept` stay where they are. The others are dealt to the smallest folds, stratum by
    stratum, and then swapped while that evens out the folds. A column `subtype` is evened out too.
    """
    if count < 1 or patients["patient_id"].is_duplicated().any():
        raise ValueError("Folds need a count of 1 or more, and one row for each patient.")
    if patients.is_empty():
        return {}
    patients = patients.sort("patient_id")
    patients = patients[np.random.default_rng(seed).permutation(len(patients))]
    ids = patients["patient_id"].to_list()
    fold = kept_folds(ids, count, kept)
    is_new = fold < 0
    strata, stratum = np.unique(_traits(patients), axis=0, return_inverse=True)
    stratum = stratum.ravel()
    _deal(fold, stratum, count)
    _even_out(fold, stratum, is_new, _likeness(strata, len(ids)), count)
    return dict(sorted(zip(ids, map(str, fold), strict=True)))


def kept_folds(ids: list[str], count: int, kept: Mapping[str, str]) -> Integers:
    """Each patient's kept fold as a number; -1 for a newcomer."""
    numbers = {str(number): number for number in range(count)}
    if unknown := sorted({kept[each] for each in ids if each in kept} - numbers.keys()):
        raise ValueError(f"Patients cannot keep folds {unknown} when there are {count} folds.")
    return np.array([numbers[kept[each]] if each in kept else -1 for each in ids], np.intp)


def _traits(patients: pl.DataFrame) -> Integers:
    """Codes for each patient's event, time bin, stage and subtype; -1 is unknown."""
    time = patients["time_days"].cast(pl.Float64).to_numpy()
    event = patients["event"].cast(pl.Int64).fill_null(-1).to_numpy()
    event = np.where(np.isnan(time), -1, event)
    edges = np.quantile(time[event == 1], _QUINTILES) if (event == 1).any() else np.empty(0)
    time_bin = np.where(event < 0, -1, np.searchsorted(edges, time))
    levels = (
        patients.get_column(name, default=pl.Series([None] * len(patients))).cast(pl.String)
        for name in ("stage", "subtype")
    )
    codes = (each.rank("dense").cast(pl.Int64).fill_null(-1).to_numpy() for each in levels)
    return np.column_stack([event, time_bin, *codes]).astype(np.intp)


def _likeness(strata: Integers, patients: int) -> Integers:
    """How much it costs for patients of two strata to share a fold.

    Summed over pairs, this is the folds' squared counts of each event, time bin, stage, subtype
    and stratum, which is least when they are even. The event outweighs the rest: deaths carry the
    information.
    """
    event, time_bin, stage, subtype = (column[:, None] == column for column in strata.T)
    cost: Integers = patients * event + 2 * (event & time_bin) + 2 * stage + 2 * subtype
    return cost + np.eye(len(strata), dtype=np.intp)


def _deal(fold: Integers, stratum: Integers, count: int) -> None:
    sizes = np.bincount(fold[fold >= 0], minlength=count)
    for patient in np.argsort(stratum, kind="stable"):
        if fold[patient] < 0:
            fold[patient] = sizes.argmin()
            sizes[fold[patient]] += 1


def _even_out(
    fold: Integers, stratum: Integers, is_new: NDArray[np.bool_], likeness: Integers, count: int
) -> None:
    """Swaps newcomers until no swap lowers the cost. Swaps leave the folds' sizes as they are."""
    is_settled = False
    while not is_settled:
        is_settled = True
        for pair in combinations(range(count), 2):
            while swap := _best_swap(fold, stratum, is_new, likeness, pair):
                fold[swap] = fold[swap[::-1]]
                is_settled = False


def _best_swap(
    fold: Integers,
    stratum: Integers,
    is_new: NDArray[np.bool_],
    likeness: Integers,
    pair: tuple[int, int],
) -> list[int]:
    """The two newcomers whose exchange between a pair of folds helps most, if any helps."""
    left, right = (_one_per_stratum(stratum, is_new & (fold == each)) for each in pair)
    if len(left) == 0 or len(right) == 0:
        return []
    held = [np.bincount(stratum[fold == each], minlength=len(likeness)) for each in pair]
    surplus = likeness @ (held[0] - held[1])
    out, back = stratum[left][:, None], stratum[right]
    gain = surplus[out] - surplus[back]
    gain -= likeness[out, out] + likeness[back, back] - 2 * likeness[out, back]
    row, column = divmod(int(gain.argmax()), len(right))
    return [int(left[row]), int(right[column])] if gain[row, column] > 0 else []


def _one_per_stratum(stratum: Integers, is_candidate: NDArray[np.bool_]) -> Integers:
    candidates = np.flatnonzero(is_candidate)
    return candidates[np.unique(stratum[candidates], return_index=True)[1]]
