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


@pytest.fixture(scope="session")
def deep_stroma(kather):
    """Kather's risk group and the covariates that it was adjusted for, with the outcome."""
    weights_and_cuts = {
        "ADI": (1.150, 0.00056),
        "DEB": (5.967, 0.03151),
        "LYM": (1.226, 0.00121),
        "MUS": (3.761, 0.02359),
        "STR": (1.154, 0.00122),
    }
    score = sum(weight * (pl.col(name) >= cut) for name, (weight, cut) in weights_and_cuts.items())
    is_high = score >= 8.347 - 1e-9  # 62 patients sit exactly on the cut.
    return kather.select(
        risk=pl.when(is_high).then(pl.lit("high")).otherwise(pl.lit("low")),
        stage=pl.col("cleanstage").cast(pl.Float64, strict=False),
        sex=pl.col("gender").replace("NA", None),
        decades=pl.col("years_to_birth").cast(pl.Float64, strict=False) / 10,
        time="days_to_event",
        event="vital_status",
    )


@pytest.fixture(scope="session")
def trial():
    """The table `d` of the R calls in these tests: 240 patients, with tied times that include 0."""
    # Unlike `default_rng`, this stream is frozen across numpy's versions, as pinned values need.
    random, n = np.random.RandomState(0), 240
    is_high, stage, age = random.rand(n) < 0.5, random.randint(4, size=n), random.normal(65, 10, n)
    x, is_treated = random.normal(3, 2, n), random.rand(n) < 0.4
    log_hazard = 0.6 * is_high + 0.3 * stage + 0.02 * (age - 65) + 0.25 * (x - 3) * is_treated
    death = 40 * (random.exponential(size=n) / np.exp(log_hazard)) ** np.where(is_high, 1.3, 1)
    censoring = random.uniform(0, 70, n)
    return pl.DataFrame(
        {
            "risk": np.where(is_high, "high", "low"),
            "stage": np.array(["I", "II", "III", "IV"])[stage],
            "age": np.where(random.rand(n) < 0.05, np.nan, age.round()),
            "x": x.round(1),
            "is_treated": is_treated,
            "fold": (np.arange(n) % 5).astype(str),
            "time": 30 * np.floor(np.minimum(death, censoring)),
            "event": death <= censoring,
        },
        nan_to_null=True,
    )
