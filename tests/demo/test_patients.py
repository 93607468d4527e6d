import numpy as np
import pytest

from hpc_assets.demo.patients import draw_patients


def test_stroma_harms_and_lymphocytes_protect_as_strongly_as_planned():
    patients = draw_patients(np.random.default_rng(0), 2000)
    hazard, days, died = np.array([(p.log_hazard, p.os_days, p.os_event) for p in patients]).T
    died_first = (days[:, None] < days) & (died[:, None] == 1)
    assert (hazard[:, None] > hazard)[died_first].mean() == pytest.approx(0.795, abs=0.02)
    assert died.mean() == pytest.approx(0.6)
    assert days.min() >= 1
    assert np.corrcoef(hazard, [p.shares["stroma"] for p in patients])[0, 1] > 0.7
    assert np.corrcoef(hazard, [p.shares["lymphocytes"] for p in patients])[0, 1] < -0.7
