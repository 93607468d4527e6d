"""How often the survival tests call a synthetic image score that adds nothing.

    python -m benchmarks.null_studies DESIGN STUDIES

Each study has 400 patients from 12 sites of unequal size, about 150 events, 15 image features and
3 clinical covariates. The models are chosen and scored by the product's own nested search.
"""

import sys
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from hpc_assets.study.folds import Folds
from hpc_assets.survival.cox import alpha_grid
from hpc_assets.survival.curves import log_rank
from hpc_assets.survival.dealing import deal_folds
from hpc_assets.survival.efron import Floats
from hpc_assets.survival.evaluation import (
    bootstrap_c,
    c_difference,
    c_difference_to_site,
    harrell_c,
)
from hpc_assets.survival.nested import score_fold
from hpc_assets.survival.score_tests import score_test
from hpc_assets.survival.selection import Search
from hpc_assets.survival.shared_training import corrected_p, widened

_PATIENTS, _SITES, _FEATURES, _COVARIATES, _DRAWS = 400, 12, 15, 3, 100
_SEARCH = Search(alpha_grid(1e-3, 1e4, 8))


class Design(NamedTuple):
    by_site: float = 0
    """How strongly the site moves both the hazard and the image features."""
    by_covariates: float = 0
    """How strongly the clinical covariates move both."""
    folds_by: Literal["patient", "site"] = "patient"


DESIGNS = {
    "noise": Design(),
    "site": Design(by_site=1),
    "held_out_sites": Design(by_site=1, folds_by="site"),
    "covariates": Design(by_covariates=1),
    "both": Design(by_site=1, by_covariates=1),
}


def null_study(design: Design, seed: int) -> tuple[pl.DataFrame, Floats, Floats]:
    """The patients with their folds, their image features and their covariates."""
    random, sizes = np.random.default_rng(seed), 1 / np.arange(2, _SITES + 2)
    site = random.choice(_SITES, _PATIENTS, p=sizes / sizes.sum())
    clinical = random.normal(size=(_PATIENTS, _COVARIATES))
    stains = random.normal(size=(_SITES, _FEATURES))
    x = random.normal(size=(_PATIENTS, _FEATURES)) + design.by_site * stains[site]
    x += design.by_covariates * clinical @ random.normal(0, 0.5, (_COVARIATES, _FEATURES))
    log_hazard = design.by_site * 0.5 * stains[site, 0]
    log_hazard += design.by_covariates * 0.4 * clinical.sum(axis=1)
    death = 1000 * random.exponential(np.exp(-log_hazard))
    censored = random.uniform(0, 1000, _PATIENTS)
    patients = pl.DataFrame(
        {
            "patient_id": [f"{number:03}" for number in range(_PATIENTS)],
            "site": site.astype(str),
            "stage": pl.Series([None] * _PATIENTS, dtype=pl.String),
            "time_days": np.ceil(np.minimum(death, censored)),
            "event": death < censored,
        }
    )
    dealt = deal_folds(patients, Folds(by=design.folds_by), seed, {})
    return patients.with_columns(fold=pl.col("patient_id").replace_strict(dealt)), x, clinical


def calls(design: Design, seed: int) -> Iterator[tuple[str, bool]]:
    """Whether each test is significant at 5%, or each 95% interval leaves out no effect."""
    patients, x, clinical = null_study(design, seed)

    def nested(features: Floats, n_clinical: int = 0) -> pl.DataFrame:
        folds = Folds(by=design.folds_by)
        return pl.concat(
            score_fold(patients, features, fold, _SEARCH, folds, seed, n_clinical)[1]
            for fold in patients["fold"].unique().sort()
        ).sort("patient_id")

    scores = nested(x)
    time, event, score, fold, site = scores["time_days", "event", "log_hazard", "fold", "site"]
    fold_and_site, covariates = fold + "/" + site, pl.DataFrame(clinical)
    for name, strata, adjusted in (
        ("none", None, None),
        ("site", site, None),
        ("clinical", None, covariates),
        ("clinical and site", site, covariates),
    ):
        test = score_test(time, event, score, folds=fold, strata=strata, covariates=adjusted)
        yield f"score test, {name}", test.p < 0.05
        yield f"score test, {name}, uncorrected", test.chi2 > 3.8415
    p = corrected_p(log_rank(time, event, scores["risk_group"], fold_and_site).p)
    yield "log-rank within site", p < 0.05

    c_index = harrell_c(time, event, score, fold_and_site)
    limits = bootstrap_c(time, event, score, seed, _DRAWS, fold_and_site)
    lead = c_difference_to_site(time, event, score, site, seed, _DRAWS, fold)
    if c_index is None or limits is None or lead is None:
        raise RuntimeError(f"Study {seed} has no pair of patients to compare.")
    low, high = widened(c_index, *limits)
    yield "C within site", not low <= 0.5 <= high
    yield "leads the site yardstick", lead[0] > 0
    # The yardstick is at least 0.5, so a model that clearly leads it is also above chance.
    yield "beats the site", lead[0] > 0 and (widened(*lead, (-1, 1))[0] > 0 or low > 0.5)

    if design.by_covariates and not design.by_site:
        combined = nested(np.hstack([clinical, x]), _COVARIATES)["log_hazard"]
        gain = c_difference(
            time, event, combined, nested(clinical)["log_hazard"], seed, _DRAWS, fold
        )
        assert gain
        low, high = widened(*gain, (-1, 1))
        yield "gain in C above 0", low > 0
        yield "gain in C below 0", high < 0


def main(name: str, studies: int) -> None:
    found = pl.DataFrame([dict(calls(DESIGNS[name], seed)) for seed in range(studies)])
    for test, share in found.mean().row(0, named=True).items():
        print(f"{name:<16}{test:<44}{share:.1%} of {studies}")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
