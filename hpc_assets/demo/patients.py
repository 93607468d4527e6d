"""Invented patients, whose survival follows from their tissue."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from hpc_assets.demo.textures import TISSUES

# Mean and standard deviation of each tissue's log abundance.
_ABUNDANCE = {
    "tumour": (0.4, 0.3),
    "stroma": (0.0, 0.7),
    "lymphocytes": (0.0, 0.7),
    "mucin": (-0.5, 0.4),
    "necrosis": (-0.5, 0.4),
}
# Gives the log hazard a standard deviation of 1.5, and so a C-index near 0.8.
_EFFECT = 1.5
_TYPICAL_SURVIVAL_DAYS = 1500
_EVENT_SHARE = 0.6


@dataclass(frozen=True)
class Patient:
    shares: dict[str, float]
    log_hazard: float
    os_days: int
    os_event: int
    age: int
    sex: str
    stage: str


def draw_patients(rng: Generator, count: int) -> list[Patient]:
    abundance = {tissue: rng.lognormal(*_ABUNDANCE[tissue], count) for tissue in TISSUES}
    total = np.sum(list(abundance.values()), axis=0)
    log_hazard = _EFFECT * np.log(abundance["stroma"] / abundance["lymphocytes"])
    death = rng.exponential(_TYPICAL_SURVIVAL_DAYS / np.exp(log_hazard))
    # Patients join at different times, and the study closes once enough of them have died.
    share_of_study = rng.uniform(0.3, 1, count)
    last_seen = share_of_study * np.quantile(death / share_of_study, _EVENT_SHARE)
    # Stage hints at the hazard, as a real one does, but adds nothing to it.
    stage = np.digitize(log_hazard + rng.normal(0, 3, count), (-3.5, 0, 3.5))
    return [
        Patient(
            shares={tissue: float(abundance[tissue][i] / total[i]) for tissue in TISSUES},
            log_hazard=float(log_hazard[i]),
            os_days=int(min(death[i], last_seen[i])) + 1,
            os_event=int(death[i] <= last_seen[i]),
            age=int(np.clip(rng.normal(66, 10), 30, 90)),
            sex=str(rng.choice(["female", "male"])),
            stage=("I", "II", "III", "IV")[stage[i]],
        )
        for i in range(count)
    ]
