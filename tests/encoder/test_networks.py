import pytest
import torch
from torch import nn

from hpc_assets.encoder.networks import _SelfAttention, build_network


def test_the_paper_network_has_the_authors_size():
    network = build_network("paper", 224, 128).eval()
    assert sum(p.numel() for p in network.parameters()) == pytest.approx(21e6, rel=0.03)
    with torch.no_grad():
        z = network(torch.full((1, 3, 224, 224), 0.5))
    assert z.shape == (1, 128)
    assert z.isfinite().all()


@pytest.mark.parametrize("name", ["paper", "small"])
@pytest.mark.parametrize("tile_px", [32, 75])
def test_any_tile_size_gives_z(name, tile_px):
    with torch.no_grad():
        assert build_network(name, tile_px, 7)(torch.ones(2, 3, tile_px, tile_px)).shape == (2, 7)


def test_the_paper_networks_weights_are_spectrally_normalised():
    layers = build_network("paper", 32, 8).modules()
    weights = [m.weight.detach().flatten(1) for m in layers if isinstance(m, nn.Conv2d | nn.Linear)]
    norms = [torch.linalg.eigvalsh(weight @ weight.T)[-1].sqrt().item() for weight in weights]
    assert norms == pytest.approx([1] * len(norms), abs=0.1)


def test_the_seed_alone_decides_the_first_weights():
    state = torch.get_rng_state()
    networks = (build_network("small", 32, 8, seed) for seed in (0, 0, 1))
    first, again, other = (nn.utils.parameters_to_vector(n.parameters()) for n in networks)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)


@torch.no_grad()
def test_attention_starts_shut_and_opens_to_the_plain_formula():
    torch.manual_seed(0)
    layer, x = _SelfAttention(32), torch.randn(2, 32, 6, 8)
    assert torch.equal(layer(x), x)
    layer.gate.fill_(0.5)
    query, key, value = (part(x).flatten(2) for part in (layer.query, layer.key, layer.value))
    attended = value @ (query.mT @ key).softmax(dim=-1).mT
    torch.testing.assert_close(layer(x), x + 0.5 * layer.output(attended.view(2, 16, 6, 8)))
