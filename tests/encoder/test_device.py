import numpy as np
import pytest
import torch

from hpc_assets.encoder.device import choose_device, half_precision, to_device
from hpc_assets.errors import StudyError


def pretend_gpus(monkeypatch, count):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)


@pytest.mark.parametrize(("name", "count"), [("cuda", 0), ("cuda:0", 0), ("cuda:2", 2)])
def test_an_absent_gpu_is_a_clear_error(monkeypatch, name, count):
    pretend_gpus(monkeypatch, count)
    with pytest.raises(StudyError, match=f"'{name}', but torch finds {count} GPUs.*'auto'"):
        choose_device(name)


@pytest.mark.parametrize(("count", "kind"), [(0, "cpu"), (1, "cuda")])
def test_auto_takes_a_gpu_if_there_is_one(monkeypatch, count, kind):
    pretend_gpus(monkeypatch, count)
    assert choose_device("auto").type == kind


@pytest.mark.parametrize(("capability", "dtype"), [(7, torch.float16), (8, torch.bfloat16)])
def test_precision_follows_the_card(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (capability, 0))
    assert half_precision(torch.device("cuda")) == dtype
    assert half_precision(torch.device("cpu")) is None
    assert half_precision(torch.device("cuda"), "float32") is None


def test_bytes_become_channels_first_between_0_and_1(tiles):
    found = to_device(tiles, torch.device("cpu")).numpy()
    np.testing.assert_allclose(found, tiles.transpose(0, 3, 1, 2) / 255, rtol=1e-6)
