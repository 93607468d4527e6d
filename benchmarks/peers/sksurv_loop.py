"""The nested search as a plain loop of scikit-survival fits, spread over processes."""

from typing import Any

import numpy as np
import polars as pl
from joblib import Parallel, delayed
from numpy.typing import NDArray
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.metrics import concordance_index_censored
from sksurv.util import Surv

from benchmarks.contestant import Clock

Array = NDArray[Any]


def search(
    clock: Clock, folder: str, resolutions: list[float], alphas: list[float], processes: int
) -> dict[str, Any]:
    patients = pl.read_parquet(f"{folder}/patients.parquet")
    outcomes = Surv.from_arrays(patients["event"].to_numpy(), patients["time_days"].to_numpy())
    outer = patients["fold"].to_numpy()
    folds = sorted(set(outer))
    clr = {f: {r: np.load(f"{folder}/{f}-{r}.npy") for r in resolutions} for f in (*folds, "all")}
    # joblib gives each process its share of BLAS threads.
    parallel, job = Parallel(processes), delayed(_held_out)
    warm_up = job(clr["all"][resolutions[0]], outcomes, outer == folds[0], alphas[-1:] * 20)
    parallel([warm_up] * 2 * processes)

    def cross_validate(jobs: list[Any]) -> tuple[Array, tuple[float, float], float]:
        c = np.reshape(parallel(jobs), (len(folds), len(resolutions), len(alphas)))
        means = c.mean(axis=0)
        tied = [(resolutions[r], alphas[a]) for r, a in np.argwhere(means >= means.max() - 1e-12)]
        # Our rule for ties: the lower resolution, then the alpha nearest 1.
        return c, min(tied, key=lambda at: (at[0], abs(np.log(at[1])), at[1])), means.max()

    with clock("selection"):
        c, (resolution, alpha), _ = cross_validate(
            [job(clr[f][r], outcomes, outer == f, alphas) for f in folds for r in resolutions]
        )
    with clock("final fits"):
        parallel(
            delayed(_fit)(atlas[resolution][outer != f], outcomes[outer != f], alpha)
            for f, atlas in clr.items()
        )
    choices, c_indices = {"all": (resolution, alpha)}, c.ravel().tolist()
    with clock("nested"):
        for fold in folds:
            rest = outer != fold
            inner = patients[fold].to_numpy()[rest]
            _, (resolution, alpha), mean = cross_validate(
                [
                    job(clr[fold][r][rest], outcomes[rest], inner == f, alphas)
                    for f in folds
                    for r in resolutions
                ]
            )
            choices[fold] = (resolution, alpha)
            c_indices += [mean, *_held_out(clr[fold][resolution], outcomes, ~rest, [alpha])]
    return {"choices": choices, "c_indices": c_indices}


def _held_out(x: Array, outcomes: Array, test: Array, alphas: list[float]) -> list[float]:
    scaled = (x[test] - x[~test].mean(axis=0)) / x[~test].std(axis=0, ddof=1)
    event, time = outcomes["event"][test], outcomes["time"][test]
    risks = (_fit(x[~test], outcomes[~test], alpha).predict(scaled) for alpha in alphas)
    return [concordance_index_censored(event, time, risk)[0] for risk in risks]


def _fit(x: Array, outcomes: Array, alpha: float) -> CoxPHSurvivalAnalysis:
    scaled = (x - x.mean(axis=0)) / x.std(axis=0, ddof=1)
    return CoxPHSurvivalAnalysis(alpha=alpha * len(x), ties="efron").fit(scaled, outcomes)
