from types import SimpleNamespace

import pytest
import torch

from hpc_assets.cluster import devices
from hpc_assets.pipeline import spreading
from hpc_assets.study.compute import Compute


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda i: SimpleNamespace(uuid=i))


@pytest.mark.usefixtures("two_gpus")
def test_workers_take_a_free_gpu_before_they_share_one(tmp_path):
    claims = [devices._own_gpu.__wrapped__(tmp_path, 2) for _ in range(3)]
    assert [index for index, _ in claims] == [0, 1, 0]
    claims[1][1].release()
    assert devices._own_gpu.__wrapped__(tmp_path, 2)[0] == 1


@pytest.mark.usefixtures("two_gpus")
@pytest.mark.parametrize("cluster", [None, "local"])
@pytest.mark.parametrize(("device", "processes"), [("auto", [2]), ("cuda:1", [])])
def test_this_machine_has_one_process_for_each_gpu(
    tmp_path, monkeypatch, cluster, device, processes
):
    started = []

    def run_here(model, items, workers, _):
        started.append(workers)
        return ((item, model.load()(item)) for item in items)

    monkeypatch.setattr(spreading, "map_isolated", run_here)
    study = SimpleNamespace(compute=Compute(cluster=cluster, device=device, workers=8))
    work = SimpleNamespace(study=study, lake=SimpleNamespace(root=tmp_path))
    assert list(spreading.map_model(work, lambda: abs, [-1, -2, -3], uses_device=True)) == [1, 2, 3]
    assert started == processes


def test_a_worker_uses_the_threads_of_the_run_as_far_as_it_has_cores(tmp_path, monkeypatch):
    used = []
    monkeypatch.setattr(torch, "set_num_threads", used.append)
    monkeypatch.setattr(devices, "available_cores", lambda: [0, 1, 2, 3])
    with devices.Share(tmp_path, "cpu", 2).taken(), devices.Share(tmp_path, "cpu", 2).taken():
        assert [devices._try_lock(lock) for lock in tmp_path.iterdir()] == [None, None]
    with devices.Share(tmp_path, "cpu", 64).taken():
        assert used == [2, 2, 4]
