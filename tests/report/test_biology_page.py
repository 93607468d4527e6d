import pytest

from hpc_assets.report.results import Notes
from tests.report.test_page import OMICS, page, whole_study

PATIENTS = {"home": 40, "small": 10, "large": 90}
COHORTS = {name: {"slides": name, **OMICS} for name in PATIENTS}


def page_of(measured):
    """The smaller a cohort is, the lower are its q values."""
    rows = [
        {"cohort": name, "hpc": 1, "n": PATIENTS[name], "feature": f"{name} cells", "rho": 0.5}
        | {"gene_set": f"{name} genes", "nes": 2.0}
        | dict.fromkeys(("q", "q_patient"), PATIENTS[name] / 100)
        for name in measured
    ]
    notes = [Notes("gsea_results", name, None, {"patients": n}, {}) for name, n in PATIENTS.items()]
    tables = whole_study() | {"immune_correlations": rows, "gsea_results": rows}
    return page(tables, notes, cohorts=COHORTS)


@pytest.mark.parametrize(
    ("measured", "cohort"),
    [(["home", "small", "large"], "home"), (["small", "large"], "large"), (["small"], "small")],
)
def test_a_card_takes_discovery_or_else_the_largest_cohort_and_names_it(measured, cohort):
    shown, n = page_of(measured), PATIENTS[cohort]

    cells, genes = (row for row in shown.rows("hpc-1") if row[0].endswith((" cells", " genes")))
    assert (cells[:2], genes[0]) == ([f"{cohort} cells", str(n)], f"{cohort} genes")
    assert f"Immune feature in {cohort}" in shown.text("hpc-1")
    assert f"Gene set in {cohort} (n = {n})" in shown.text("hpc-1")
    for name in measured:
        assert f"{name} genes" in shown.text("gsea")
