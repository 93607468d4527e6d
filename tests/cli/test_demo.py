import re
import subprocess
import sys

from tests.study_folder import StudyFolder


def test_the_demo_recovers_its_planted_signal_and_a_second_run_computes_nothing(tmp_path):
    command = [sys.executable, "-m", "hpc_assets", "demo"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "synthetic" in result.stdout
    # The demo is small, and the checks rightly say so. Nothing may be wrong with its inputs.
    warnings = set(re.findall(r"Warning: (\w+)", result.stdout + result.stderr))
    assert warnings <= {
        "multivariable_models_are_whole",
        "hpcs_are_stable",
        "subtype_survival_is_whole",
        # The trial's sites stain differently.
        "new_slides_are_usual",
        "new_batch_is_usual",
    }
    assert "Synthetic data" in (tmp_path / "demo/lake/report/index.html").read_text()

    demo = StudyFolder(tmp_path / "demo")
    assert demo.sql("SELECT DISTINCT is_synthetic FROM cohorts") == [(True,)]
    ((c_index,),) = demo.sql(
        "SELECT c_index FROM evaluation WHERE kind = 'external' AND model = 'hpc'"
    )
    ((agreement,),) = demo.sql(
        "SELECT corr(log_hazard, true_log_hazard) FROM final.risk_scores "
        "JOIN read_csv(?) USING (cohort, patient_id) WHERE cohort = 'trial' AND model = 'hpc'",
        str(demo.folder / "truth.csv"),
    )
    assert c_index > 0.68
    assert agreement > 0.6
    assert demo.sql("SELECT DISTINCT fault FROM artefacts WHERE is_dropped ORDER BY 1") == [
        ("blur",),
        ("pen",),
    ]
    found = demo.sql("SELECT DISTINCT gene_set FROM gsea_results WHERE q_patient < 0.01")
    assert {("Synthetic stroma genes",), ("Synthetic lymphocytes genes",)} <= set(found)
    aucs = demo.sql("SELECT macro_auc FROM subtype_evaluation WHERE patient_group != 'adaptation'")
    assert len(aucs) == 3
    assert min(aucs) > (0.7,)
    assert "Subtype calls against the labels" in result.stdout
    assert "Computed 0 of" in demo.hpc("run").stdout
