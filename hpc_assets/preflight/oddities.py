"""Slides and patients that are sound alone, and doubtful beside the others."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np
import polars as pl

from hpc_assets.errors import Problem
from hpc_assets.pipeline.inputs.overlap import overlap_problems, shared_patients
from hpc_assets.study.model import Study

# The pixel sizes of most scanners at 40x and at 20x.
_ORDINARY = ((0.21, 0.28), (0.42, 0.56))
_ALIKE = 1.2
_RARE = 0.1


def odd_pixel_sizes(slides: pl.DataFrame) -> Iterator[Problem]:
    """Of one cohort's usable slides, those with a rare size that is no usual second objective's."""
    sizes = np.sort(slides["mpp"].to_numpy())
    if len(sizes) < 3:
        return
    usual = sizes[len(sizes) // 2]
    for path, mpp in slides["path", "mpp"].rows():
        first, last = np.searchsorted(sizes, [mpp / _ALIKE, mpp * _ALIKE])
        is_rare = last - first <= max(1, _RARE * len(sizes)) and not first <= len(sizes) // 2 < last
        if is_rare and not (_is_ordinary(mpp) and _is_ordinary(usual)):
            yield Problem(
                path,
                f"Its pixel size is {mpp:.3g} um, and the cohort's median {usual:.3g}. It is used, "
                "but a wrong size gives tiles at the wrong scale. Check it, and give the true "
                "value in the manifest's `mpp` column.",
            )


def _is_ordinary(mpp: float) -> bool:
    return any(least <= mpp <= most for least, most in _ORDINARY)


def patients_in_two_cohorts(study: Study, slides: pl.DataFrame) -> Iterator[Problem]:
    # A slide whose patient is unknown can still share its bytes.
    slides = slides.with_columns(pl.coalesce("patient_id", pl.format("of {}", "path")))
    names = sorted(study.cohorts, key=lambda name: name != study.discovery)
    for first, second in combinations(names, 2):
        usable = slides.filter(cohort=first, status="pending")
        shared = shared_patients(slides.filter(cohort=second), usable)
        if first == study.discovery:
            yield from overlap_problems(second, shared)
            continue
        for patient, twin in shared.items():
            yield Problem(
                f"{second}/{patient}",
                f"Has the id, or a slide's bytes, of {first}/{twin}, and so is evaluated in both "
                "cohorts. If they are one person, remove one.",
            )
