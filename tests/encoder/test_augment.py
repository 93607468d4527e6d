from dataclasses import replace

import pytest
import torch

from hpc_assets.encoder.augment import Views, random_views

PLAIN = Views((1.0, 1.0), 1.0, (0, 0, 0, 0), jitter_probability=0, grey_probability=0)
PAPER = Views((0.75, 1.0), 1.0, (0.8, 0.8, 0.8, 0.2), jitter_probability=0.8, grey_probability=0.2)
TILE = torch.rand(3, 16, 16, generator=torch.Generator().manual_seed(0))
PINK = torch.tensor([0.55, 0.4, 0.5])[:, None, None].expand(3, 4, 4)


def views_of(tile, views, count=400, seed=0):
    return random_views(tile.repeat(count, 1, 1, 1), views, torch.Generator().manual_seed(seed))


def luma(views):
    return views.movedim(-3, -1) @ torch.tensor([0.299, 0.587, 0.114])


def test_plain_views_are_the_eight_flips_and_quarter_turns():
    turns = torch.stack([t.rot90(k, (1, 2)) for t in (TILE, TILE.flip(1)) for k in range(4)])
    error, nearest = (views_of(TILE, PLAIN)[:, None] - turns).abs().amax(dim=(2, 3, 4)).min(dim=1)
    assert error.max() < 1e-5
    assert nearest.bincount(minlength=8).min() > 30


def test_one_seed_gives_one_result():
    first, again, other = (views_of(TILE, PAPER, seed=seed) for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert 0 <= first.min() <= first.max() <= 1


def test_crops_have_the_asked_area_and_size_and_stay_inside():
    position = ((torch.arange(32) + 0.5) / 32).expand(3, 32, 32)
    views = views_of(position, replace(PLAIN, crop_area=(0.2, 0.3), size=0.5))
    assert views.shape[2:] == (16, 16)
    low, high = views.flatten(1).aminmax(dim=1)
    area = ((high - low) * 16 / 15) ** 2
    assert (area.min().item(), area.max().item()) == pytest.approx((0.2, 0.3), abs=0.003)
    assert (low.min().item(), high.max().item()) == pytest.approx((0, 1), abs=0.03)


def test_grey_views_come_at_their_rate_and_keep_the_luma():
    views = views_of(PINK, replace(PLAIN, grey_probability=0.2))
    assert (views.std(dim=(1, 2, 3)) < 1e-3).float().mean().item() == pytest.approx(0.2, abs=0.06)
    assert (luma(views) - luma(PINK)).abs().max() < 1e-5


def test_brightness_is_jittered_at_its_rate_and_strength():
    views = views_of(PINK, replace(PLAIN, jitter=(0.5, 0, 0, 0), jitter_probability=0.8))
    gain = (views / PINK).mean(dim=(1, 2, 3))
    assert ((gain - 1).abs() > 1e-4).float().mean().item() == pytest.approx(0.8, abs=0.06)
    assert (gain.min().item(), gain.max().item()) == pytest.approx((0.5, 1.5), abs=0.02)


@pytest.mark.parametrize("jitter", [(0, 0.8, 0, 0), (0, 0, 0.8, 0), (0, 0, 0, 0.2)])
def test_contrast_saturation_and_hue_change_the_colour_but_not_the_mean_luma(jitter):
    views = views_of(PINK, replace(PLAIN, jitter=jitter, jitter_probability=1))
    assert (views - PINK).abs().max() > 0.03
    assert (luma(views) - luma(PINK)).abs().max() < 1e-5


def test_focus_jitter_blurs_some_views_and_sharpens_others_but_leaves_flat_colour():
    tile, focus = 0.4 + 0.2 * TILE, replace(PLAIN, focus=1.0)
    contrast = views_of(tile, focus).std(dim=(1, 2, 3)) / tile.std()
    # The mean of nine independent pixels has a third of their spread.
    assert 0.3 < contrast.min() < 0.45
    assert 1.7 < contrast.max() < 2
    torch.testing.assert_close(views_of(PINK, focus, count=1)[0], PINK)
