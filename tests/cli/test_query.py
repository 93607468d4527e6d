import csv
import json

import pytest

from hpc_assets.cli.query import print_query, ready_queries
from hpc_assets.errors import StudyError
from tests.study_folder import StudyFolder


@pytest.fixture
def ask(finished_study, capsys):
    def ask(query, output="json", study=finished_study):
        print_query(*study.open(), query, output)
        text = capsys.readouterr().out
        return json.loads(text) if output == "json" else text

    return ask


@pytest.mark.parametrize("name", ready_queries())
def test_ready_queries_run_before_and_after_the_models_exist(ask, finished_study, tmp_path, name):
    early = StudyFolder(tmp_path)
    early.change(discovery="a", cohorts={"a": {"slides": str(finished_study.folder / "trial")}})
    early.run("outcomes")
    assert ask(name, study=early) == []
    assert bool(ask(name)) == (name not in ("slide_problems", "unscored_patients"))


def test_patient_risk_has_one_row_for_each_patient(ask):
    rows = ask("patient_risk")
    assert len(rows) == len({row["patient_id"] for row in rows}) == 48
    assert all(row["time_days"] is not None for row in rows)


def test_json_is_strict_and_keeps_types(ask):
    query = "SELECT 1.5 a, 'nan'::DOUBLE b, '007' c, [1, 2] d, DATE '2020-01-02' e, NULL f"
    assert ask(query) == [
        {"a": 1.5, "b": None, "c": "007", "d": [1, 2], "e": "2020-01-02", "f": None}
    ]


def test_csv_keeps_text_from_becoming_a_formula(ask):
    text = ask("SELECT '=1+1' a, -2 b, 'x,\"y' c, NULL d", "csv")
    assert list(csv.reader(text.splitlines())) == [list("abcd"), ["'=1+1", "-2", 'x,"y', ""]]


def test_a_table_says_when_it_is_cut_and_shows_brackets_as_text(ask):
    text = ask("SELECT '[bold]x' FROM range(500)", "table")
    assert text.count("[bold]x") == 201
    assert "first 200 rows" in text


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("top_hpc", "Did you mean 'top_hpcs'"),
        ("FROM nope", "nope"),
        ("DROP VIEW tiles", "read-only"),
    ],
)
def test_a_bad_query_is_explained(ask, query, message):
    with pytest.raises(StudyError, match=message):
        ask(query)


def test_a_moved_lake_reads_its_own_files(ask, study):
    ask("overview", study=study)
    ((view,),) = study.sql("SELECT sql FROM duckdb_views() WHERE view_name = 'folds'")
    assert str(study.folder) in view
