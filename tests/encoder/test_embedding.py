import numpy as np
import pytest
import torch
from safetensors.torch import load, save

from hpc_assets.encoder.embedding import Embedder
from hpc_assets.encoder.networks import build_network


@pytest.fixture(scope="module", params=["small", "paper"])
def trained(request, new_trainer, steps_of):
    """The trained network, and a way to embed with its saved weights on a device."""
    trainer = new_trainer(request.param, steps=3)
    list(steps_of(trainer))
    saved = save(trainer.weights())

    def embedder(device="cpu"):
        untrained = build_network(request.param, 32, 16, seed=1)
        return Embedder(untrained, load(saved), torch.device(device))

    return trainer.network, embedder


def assert_close(found, expected, share_of_spread):
    """Relative to how far tiles lie apart, since a young network puts them all close together."""
    assert np.abs(found - expected).max() < share_of_spread * expected.std(axis=0).mean()


def test_the_embedder_is_the_trained_network_in_evaluation_mode(trained, tiles):
    network, embedder = trained
    with torch.no_grad():
        expected = network.eval()(torch.tensor(tiles.transpose(0, 3, 1, 2) / 255).float()).numpy()
    found = embedder()(tiles)
    assert (found.shape, found.dtype) == ((64, 16), np.float32)
    assert_close(found, expected, 0.01)


def test_an_embedding_does_not_depend_on_its_batch(trained, tiles):
    embed = trained[1]()
    alone = np.vstack([embed(tile[None]) for tile in tiles[:8]])
    assert_close(embed(tiles)[:8], alone, 0.01)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_a_gpu_agrees_with_the_cpu_to_half_precision(trained, tiles):
    expected = trained[1]()(tiles)
    np.testing.assert_allclose(trained[1]("cuda")(tiles), expected, atol=0.02 * abs(expected).max())
