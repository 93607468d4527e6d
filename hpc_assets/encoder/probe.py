"""Whether a network's weights bear rounding, judged on fixed tiles and so alike for every slide."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

_GRAINS_PX = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48)
# About those of a tile after the default stain normalisation, in red, green and blue.
_MEANS, _SDS = (0.66, 0.48, 0.59), (0.19, 0.21, 0.18)


@torch.inference_mode()
def rounding_error(
    rounded: Callable[[Tensor], Tensor], exact: Callable[[Tensor], Tensor], tile_px: int
) -> float:
    """The furthest that a tile's vector moves, as a share of the way to its nearest neighbour."""
    tiles = _blots(tile_px)
    found, expected = rounded(tiles), exact(tiles)
    gaps = (expected - expected[:, None]).norm(dim=2).fill_diagonal_(torch.inf).amin(dim=1)
    return float(((found - expected).norm(dim=1) / gaps).max())


def _blots(side: int) -> Tensor:
    """Noise in the colours of H&E, from fine to coarse."""
    rng = torch.Generator().manual_seed(0)
    coarse = (torch.rand(1, 1, *[side // grain + 2] * 2, generator=rng) for grain in _GRAINS_PX)
    noise = torch.cat([functional.interpolate(each, side, mode="bilinear") for each in coarse])
    shades = functional.instance_norm(noise).permute(0, 2, 3, 1)
    return (torch.tensor(_MEANS) + shades * torch.tensor(_SDS)).clamp(0, 1).permute(0, 3, 1, 2)
