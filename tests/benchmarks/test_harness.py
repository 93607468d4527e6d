import json
import subprocess

import numpy as np
import pytest

from benchmarks import __main__ as command
from benchmarks import bench as harness
from benchmarks.bench import Bench, Row
from benchmarks.stages import cox

CONTESTANTS = """
def spike(clock, megabytes):
    with clock("filling"):
        size = len(b"x" * megabytes * 10**6)
    return {"size": size}

def fail(clock):
    raise RuntimeError
"""


@pytest.fixture
def bench(tmp_path, monkeypatch):
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "benchmarks/__init__.py").touch()
    (tmp_path / "benchmarks/contestant.py").symlink_to(harness.ROOT / "benchmarks/contestant.py")
    (tmp_path / "benchmarks/toys.py").write_text(CONTESTANTS)
    monkeypatch.setattr(harness, "ROOT", tmp_path)
    return Bench(tmp_path)


def test_memory_is_the_contestants_own_even_for_a_spike(bench):
    ballast = np.ones(300 * 10**6, np.uint8)

    run = bench.run("toys:spike", megabytes=100)

    assert 0.1 < run.peak_gb < ballast.nbytes / 2e9
    assert (list(run.parts), run.facts, bench.runs) == (["filling"], {"size": 10**8}, [run])


def test_a_contestant_that_fails_gives_no_figure(bench):
    with pytest.raises(subprocess.CalledProcessError):
        bench.run("toys:fail")
    assert not bench.runs


@pytest.mark.parametrize(("is_met", "code"), [(True, 0), (None, 0), (False, 1)])
def test_a_missed_limit_is_recorded_and_fails_the_command(
    tmp_path, monkeypatch, capsys, is_met, code
):
    monkeypatch.setattr(cox, "compare", lambda _: [Row("Cox", "1 s", ratio=2, is_met=is_met)])

    assert command.main([str(tmp_path), "cox"]) == code

    assert "| Cox | 1 s |  | 2.0x |" in capsys.readouterr().out
    record = json.loads((tmp_path / "full/results/cox.json").read_text())
    assert record["rows"][0]["is_met"] is is_met
