import numpy as np
import pytest
import torch
from torch import nn

from hpc_assets.subtypes.attribution import attribute
from hpc_assets.subtypes.networks import build_classifier
from hpc_assets.subtypes.pictures import ZERO_LEVEL, as_levels, as_text, from_text

CPU = torch.device("cpu")
TILE = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)


class OnePixel(nn.Module):
    """Class 1's logit is a function of the green in row 2, column 5."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, tiles):
        logit = self.function(tiles[:, 1, 2, 5])
        return torch.stack([torch.zeros_like(logit), logit], dim=1)


@pytest.mark.parametrize("target", [0, 1])
def test_a_linear_model_gives_each_pixel_its_weight_times_its_departure_from_grey(target):
    weights = np.random.default_rng(1).normal(size=(2, *TILE.shape))
    linear = nn.Linear(TILE.size, 2)
    linear.weight.data = torch.tensor(weights).float().permute(0, 3, 1, 2).flatten(1)
    found = attribute([nn.Sequential(nn.Flatten(), linear)], TILE, target, CPU)
    departure = TILE / 255 - 0.5
    expected = ((weights[target] - weights[1 - target]) * departure).sum(axis=2)
    np.testing.assert_allclose(found.pixels, expected, atol=1e-4)


@pytest.mark.parametrize(("steepness", "n_points"), [(20, 16), (400, 256)])
def test_a_saturated_model_credits_the_one_pixel_that_it_reads(steepness, n_points):
    tile = np.zeros_like(TILE)
    tile[2, 5, 1] = tile[9, 9, 1] = 255
    model = OnePixel(lambda green: 80 * torch.sigmoid(steepness * (green - 0.75)))
    found = attribute([model], tile, 1, CPU)
    assert np.argwhere(found.pixels).tolist() == [[2, 5]]
    assert found.pixels[2, 5] == pytest.approx(80, rel=0.05)
    assert found.n_points == n_points


def test_the_pixels_add_up_to_the_change_in_the_log_odds_of_the_ensembles_mean_probability():
    members = [build_classifier("small", 3, seed=seed).eval() for seed in range(3)]
    both = torch.stack([torch.tensor(TILE).permute(2, 0, 1) / 255, torch.full((3, 12, 16), 0.5)])
    for member in members:
        # Without this, an untrained network's output hardly depends on its input.
        torch.optim.swa_utils.update_bn([both], member)
        member.head.weight.data *= 20
    chance = sum(member(both).softmax(dim=1)[:, 2] for member in members) / 3
    end, start = chance.logit().tolist()
    found = attribute(members, TILE, 2, CPU)
    assert abs(end - start) > 1
    assert (found.log_odds, found.baseline_log_odds) == pytest.approx((end, start), abs=1e-3)
    assert found.pixels.sum() == pytest.approx(end - start, rel=0.05)


@pytest.mark.parametrize("scale", [0, 1e-6, 40])
def test_a_stored_map_is_within_half_a_level(scale):
    signed = scale * np.random.default_rng(0).normal(size=(5, 7)).astype(np.float32)
    levels, step = as_levels(signed)
    restored = (from_text(as_text(levels, ".png")).astype(int) - ZERO_LEVEL) * step
    assert np.abs(restored - signed).max() <= np.abs(signed).max() / 253
