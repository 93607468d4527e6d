"""A summary of the training slides that names none of them, and a slide measured against it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpc_assets.drift.departures import (
    MEASURES,
    VECTOR_MEASURES,
    Means,
    Usual,
    departures,
    hpc_colours,
    learn_usual,
    means_of,
)
from hpc_assets.drift.sample import SIZES, Floats, Sample
from hpc_assets.drift.tails import upper_p

FEWEST_PATIENTS = 8

_PARTS = 20
_LEAST_VARIANCE = 1e-12
_LEAST_SHARE_OF_SLIDES = 0.75


class Comparison(NamedTuple):
    size: int
    """The number of tiles compared."""
    p: dict[str, float]
    """Without stain, if the slide or the training slides have no pixels."""
    directions: dict[str, Floats]


@dataclass(frozen=True)
class Reference:
    """Arrays named `<size>/<what>`, for each number of tiles that most training slides have."""

    arrays: Mapping[str, Floats]

    @property
    def sizes(self) -> list[int]:
        return [size for size in SIZES if f"{size}/patients" in self.arrays]

    def at(self, size: int, name: str) -> Floats:
        return self.arrays[f"{size}/{name}"]

    def compare(self, sample: Sample) -> Comparison:
        size = max(size for size in self.sizes if size <= len(sample.hpc))
        usual = Usual(*(self.at(size, name) for name in Usual._fields))
        values, directions = departures(means_of([sample], size, len(usual.hpc_colours)), usual)
        if not (sample.colour.any() and usual.hpc_colours.any()):
            del values["stain"], directions["stain"]
        return Comparison(
            size,
            {name: upper_p(rows[0], self.at(size, name)) for name, rows in values.items()},
            {name: rows[0] for name, rows in directions.items()},
        )


def z_limit(level: float) -> float:
    """The normal score above which a slide is flagged. The measures share the level."""
    return -NormalDist().inv_cdf(level / len(MEASURES))


def learn_reference(
    samples: Sequence[Sample], patients: Sequence[str], hpc_count: int, vote_error: float = 0
) -> Reference:
    """It has no sizes if there are too few patients. Their names do not change it, but order does.

    A slide lies nearer to a centre that it helped to make than a new one would. So each is
    measured against the others, without a twentieth of the patients that includes its own.
    `vote_error` is the variance of an error that all their vote shares have in common.
    """
    numbers = {patient: number for number, patient in enumerate(dict.fromkeys(patients))}
    if len(numbers) < FEWEST_PATIENTS:
        return Reference({})
    patient = np.array([numbers[name] for name in patients])
    part, tiles = patient % _PARTS, np.array([len(sample.hpc) for sample in samples])
    colours = hpc_colours(samples, hpc_count)
    colours_without = {
        held: hpc_colours(
            [samples[row] for row in np.flatnonzero(part != held).tolist()], hpc_count
        )
        for held in np.unique(part)
    }
    arrays: dict[str, Floats] = {}
    for size in SIZES:
        rows = np.flatnonzero(tiles >= size)
        count = len(np.unique(patient[rows]))
        if len(rows) < _LEAST_SHARE_OF_SLIDES * len(samples) or count < FEWEST_PATIENTS:
            break
        means = means_of([samples[row] for row in rows.tolist()], size, hpc_count)
        found = learn_usual(means, colours)._asdict() | {"patients": np.array([count], float)}
        found |= _held_out(means, part[rows], colours_without)
        found["vote_noise"] = np.array([vote_error / max(means.vote_share.var(), _LEAST_VARIANCE)])
        arrays |= {f"{size}/{name}": np.ascontiguousarray(each) for name, each in found.items()}
    return Reference(arrays)


def _held_out(
    means: Means, part: NDArray[np.int64], colours_without: Mapping[int, Floats]
) -> dict[str, Floats]:
    """Each measure's values in order, and the moments of each vector measure's directions."""
    found = []
    for held in np.unique(part):
        others, own = (Means(*(m[rows] for m in means)) for rows in (part != held, part == held))
        found.append(departures(own, learn_usual(others, colours_without[held])))
    arrays = {name: np.sort(np.concatenate([v[name] for v, _ in found])) for name in MEASURES}
    for name in VECTOR_MEASURES:
        directions = np.concatenate([each[name] for _, each in found])
        arrays[f"{name}_direction"] = centre = directions.mean(axis=0)
        products = np.einsum("ij,ik->jk", directions - centre, directions - centre)
        covariance = products / (len(directions) - 1)
        arrays[f"{name}_traces"] = np.array([covariance.trace(), (covariance**2).sum()])
    return arrays
