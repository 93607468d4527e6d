import subprocess
import sys

from tests.study_folder import StudyFolder


def test_the_demo_recovers_its_planted_signal_and_a_second_run_computes_nothing(tmp_path):
    command = [sys.executable, "-m", "hpc_assets", "demo"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "synthetic" in result.stdout
    assert "Warning" not in result.stdout + result.stderr

    demo = StudyFolder(tmp_path / "demo")
    assert demo.sql("SELECT DISTINCT is_synthetic FROM cohorts") == [(True,)]
    ((c_index,),) = demo.sql("SELECT c_index FROM evaluation WHERE kind = 'external'")
    ((agreement,),) = demo.sql(
        "SELECT corr(log_hazard, true_log_hazard) FROM final.risk_scores "
        "JOIN read_csv(?) USING (cohort, patient_id) WHERE cohort = 'trial'",
        str(demo.folder / "truth.csv"),
    )
    assert c_index > 0.68
    assert agreement > 0.6
    assert "Computed 0 of" in demo.hpc("run").stdout
