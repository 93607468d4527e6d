"""Whether a batch of slides, taken together, differs from the training slides."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from hpc_assets.drift.departures import MEASURES, VECTOR_MEASURES
from hpc_assets.drift.reference import Comparison, Reference

FEWEST_PATIENTS = 3
LEAST_SHIFT = 0.5
"""A batch of hundreds shows shifts too slight to matter, such as the encoder's own overfit."""


class Shift(NamedTuple):
    size: float
    """Roughly, in standard deviations of the training slides."""
    p: float


def batch_shifts(
    slides: Sequence[Comparison], patients: Sequence[str], reference: Reference
) -> dict[str, Shift]:
    """By measure. Ranks and directions are bounded, so no single slide makes a shift.

    A patient's slides are alike, so they share one patient's weight.
    """
    _, patient, counts = np.unique(patients, return_inverse=True, return_counts=True)
    weights = 1 / counts[patient] / len(counts)
    size = sorted(slide.size for slide in slides)[len(slides) // 2]
    noise = 1 / len(counts) + 1 / reference.at(size, "patients").item()
    shifts = {}
    for name in filter(slides[0].p.__contains__, MEASURES):
        mean_p = float(np.average([slide.p[name] for slide in slides], 0, weights))
        further = reference.at(size, "vote_noise").item() if name == "vote_share" else 0
        shifts[name] = raised = _raised(mean_p, noise + further)
        if name in VECTOR_MEASURES:
            mean = np.average([slide.directions[name] for slide in slides], 0, weights)
            gap = float(((mean - reference.at(size, f"{name}_direction")) ** 2).sum())
            turned = _turned(gap, noise, *reference.at(size, f"{name}_traces"))
            # Slides may all lean one way, or lie far out on several sides. Both tests share p.
            clearer = min(raised, turned, key=lambda shift: shift.p)
            shifts[name] = Shift(clearer.size, min(2 * clearer.p, 1))
    return shifts


def is_shifted(shift: Shift, level: float) -> bool:
    return shift.p < level / len(MEASURES) and shift.size >= LEAST_SHIFT


def _raised(mean_p: float, noise: float) -> Shift:
    """The one-sided Mann-Whitney test: each p is the share of training slides that lie higher."""
    from scipy.special import ndtr

    size = -(2**0.5) * NormalDist().inv_cdf(min(max(mean_p, 1e-4), 1 - 1e-4))
    return Shift(size, float(ndtr((mean_p - 0.5) / np.sqrt(noise / 12))))


def _turned(gap: float, noise: float, trace: float, trace_of_square: float) -> Shift:
    """A spatial sign test, with Satterthwaite's chi-squared for the squared gap between means."""
    from scipy.special import chdtrc

    if not trace_of_square:
        return Shift(0, 1)
    scale = trace_of_square / trace
    size = np.sqrt(max(gap - noise * trace, 0) / scale)
    return Shift(float(size), float(chdtrc(trace / scale, gap / noise / scale)))
