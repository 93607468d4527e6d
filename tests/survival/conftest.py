import numpy as np
import polars as pl
import pytest


@pytest.fixture(scope="session")
def cohort():
    """Makes (x, time, event): collinear covariates like CLR's, and tied times that include 0."""

    def make(patients, covariates, seed):
        random = np.random.default_rng(seed)
        x = random.normal(size=(patients, covariates)) * random.uniform(0.5, 2, covariates)
        x -= x.mean(axis=1, keepdims=True)
        time = np.floor(10 * random.exponential(np.exp(-x[:, 0])))
        return x, time, random.random(patients) < 0.6

    return make


@pytest.fixture(scope="session")
def kather(data):
    """Tissue shares and survival of 500 TCGA patients (Kather et al. 2019)."""
    return pl.read_excel(
        data("tables/composition/TCGA_MEASUREMENTS.xlsx"),
        columns=[
            *["ADI", "BACK", "DEB", "LYM", "MUC", "MUS", "NORM", "STR", "TUM"],
            *["cleanstage", "gender", "years_to_birth", "days_to_event", "vital_status"],
        ],
    )


@pytest.fixture(scope="session")
def from_r(data):
    """Looks up what R's `survival` gives on that table."""
    table = pl.read_csv(data("tables/composition/kather2019_expected_R.tsv"), separator="\t")
    return lambda model, quantity: table.filter(model=model, quantity=quantity)["value"].to_numpy()
