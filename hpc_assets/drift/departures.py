"""How far, and in which direction, slides depart from a set of training slides."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpc_assets.drift.sample import Floats, Sample

MEASURES = ("stain", "distance", "vote_share", "composition")
VECTOR_MEASURES = ("stain", "composition")

_TINY = 1e-9


class Means(NamedTuple):
    """A row for each slide."""

    shares: Floats
    colour: Floats
    distance: Floats
    vote_share: Floats


class Usual(NamedTuple):
    """The training slides' centre and spread, which turn a vector into standard deviations."""

    hpc_colours: Floats
    stain_centre: Floats
    stain_whitener: Floats
    composition_centre: Floats
    composition_whitener: Floats


def means_of(samples: Sequence[Sample], size: int, hpc_count: int) -> Means:
    hpc, vote_share, distance, colour = map(
        np.stack, zip(*(sample.first(size) for sample in samples), strict=True)
    )
    return Means(
        np.stack([np.bincount(row, minlength=hpc_count) for row in hpc]) / size,
        colour.mean(axis=1, dtype=np.float64),
        distance.mean(axis=1, dtype=np.float64),
        vote_share.mean(axis=1, dtype=np.float64),
    )


def hpc_colours(samples: Sequence[Sample], hpc_count: int) -> Floats:
    """Each HPC's mean colour. One without tiles has the mean of all."""
    hpc = np.concatenate([sample.hpc for sample in samples])
    colour = np.concatenate([sample.colour for sample in samples]).astype(np.float64)
    sums = np.stack([np.bincount(hpc, channel, hpc_count) for channel in colour.T], axis=1)
    counts = np.bincount(hpc, minlength=hpc_count)[:, None]
    return np.where(counts > 0, sums / np.maximum(counts, 1), colour.mean(axis=0))


def learn_usual(means: Means, colours: Floats) -> Usual:
    return Usual(colours, *_whitening(_stain(means, colours)), *_whitening(np.sqrt(means.shares)))


def departures(means: Means, usual: Usual) -> tuple[dict[str, Floats], dict[str, Floats]]:
    """By measure: a statistic that is high for an unusual slide, and a vector's direction."""
    vectors = {
        "stain": _product(
            _stain(means, usual.hpc_colours) - usual.stain_centre, usual.stain_whitener
        ),
        # Square roots give rare and common HPCs the same sampling noise, and need no fix for 0.
        "composition": _product(
            np.sqrt(means.shares) - usual.composition_centre, usual.composition_whitener
        ),
    }
    lengths = {name: np.sqrt((vector**2).sum(axis=1)) for name, vector in vectors.items()}
    return (
        lengths | {"distance": means.distance, "vote_share": -means.vote_share},
        {name: vectors[name] / np.maximum(lengths[name], _TINY)[:, None] for name in vectors},
    )


def _stain(means: Means, colours: Floats) -> Floats:
    """Colour less that of the slide's HPCs, so that much mucin is not taken for a pale stain."""
    return means.colour - _product(means.shares, colours)


def _whitening(rows: Floats) -> tuple[Floats, Floats]:
    """The mean, and the inverse square root of a covariance that is shrunk when rows are few."""
    count, width = rows.shape
    centre = rows.mean(axis=0)
    variances, axes = np.linalg.eigh(_product((rows - centre).T, rows - centre) / count)
    ridge = variances.mean() * width / (count + width) + _TINY
    return centre, _product(axes / np.sqrt(variances + ridge), axes.T)


def _product(left: Floats, right: Floats) -> Floats:
    # BLAS would round differently on another number of threads.
    return np.asarray(np.einsum("ij,jk->ik", left, right))
