"""The archive holds a synthetic study of 10 patients, with the lake that release 0.1.0 wrote."""

import json
import tarfile
from pathlib import Path

import pytest

from hpc_assets.cli.query import print_query
from tests.study_folder import StudyFolder

ROWS = {
    "slides": 11,
    "patients": 10,
    "outcomes": 10,
    "folds": 10,
    "tiles": 132,
    "embeddings": 132,
    "atlas": 30,
    "tile_hpcs": 396,
    "hpc_compositions": 300,
    "model_selection": 6,
    "cox_model": 30,
    "risk_scores": 30,
    "final.risk_scores": 10,
    "evaluation": 1,
}
COLUMNS = "cohort, fold, model, patient_id, log_hazard, risk_group, is_training"
SCORES = f"SELECT {COLUMNS} FROM risk_scores WHERE model = 'hpc' ORDER BY ALL"


@pytest.fixture
def released(tmp_path, capsys):
    with tarfile.open(Path(__file__).with_name("release_0.1.0.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    study = StudyFolder(tmp_path)
    print_query(*study.open(), "c_index", "json")
    assert json.loads(capsys.readouterr().out)[0]["c_index"] == pytest.approx(13 / 18)
    return study


def test_it_opens_whole_and_serves_its_scores_until_a_run_has_caught_up(released):
    assert {name: len(released.sql(f"FROM {name}")) for name in ROWS} == ROWS
    assert released.sql("FROM final.shap_values") == []
    before = released.sql(SCORES)
    costly = (
        "tables/training_set/*",
        "pixels/*/*.jpegs",
        "models/encoder/*",
        "tables/embeddings/*/*",
    )
    files = [released.files(pattern) for pattern in costly]
    computed = released.run("cox_model")
    assert released.sql(SCORES) == before

    computed |= released.run()
    assert not computed & {"tiles", "encoder", "training_embeddings"}
    assert all(files)
    assert [released.files(pattern) for pattern in costly] == files
    assert released.sql("SELECT bool_and(is_latest) FROM commits") == [(True,)]
    assert released.sql("SELECT DISTINCT release FROM risk_scores") == [("r1",)]
    assert (released.folder / "lake/report/index.html").exists()


def test_without_the_artefact_pass_it_keeps_its_hpcs_and_scores(released):
    before, labels = released.sql(SCORES), released.files("tables/tile_hpcs/*/*")
    released.change(artefacts={"enabled": False})
    StudyFolder(released.folder, has_report=False).run()
    assert released.files("tables/tile_hpcs/*/*") == labels
    after = released.sql(SCORES)
    assert [row[:4] for row in after] == [row[:4] for row in before]
    assert [row[4] for row in after] == pytest.approx([row[4] for row in before], rel=1e-6)
    assert released.sql("FROM final.shap_values") != []
