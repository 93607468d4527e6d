"""Trained networks, rearranged in place to be applied quickly. They cannot be trained again."""

from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval, fuse_linear_bn_eval, parametrize

from hpc_assets.encoder.networks import PaperNetwork, Residual
from hpc_assets.encoder.probe import rounding_error
from hpc_assets.encoder.winograd import WinogradConvolution
from hpc_assets.progress import log

_MOST_ROUNDING_ERROR = 0.02
"""Of the way to a tile's nearest neighbour, which changes few neighbours."""


def freeze_for_bfloat16(
    network: PaperNetwork, tile_px: int
) -> tuple[nn.Module, torch.dtype | None]:
    """For the CPU, with the type that it took. Some weights magnify rounding, and keep float32."""
    # A copy of a layer with spectral norm would break when the original's is folded.
    _fold(network)
    exact = freeze(deepcopy(network), cpu := torch.device("cpu"), None)
    rounded = freeze(network, cpu, torch.bfloat16)
    if rounding_error(rounded, exact, tile_px) <= _MOST_ROUNDING_ERROR:
        return rounded, torch.bfloat16
    log.info("Embedding in float32, since bfloat16 would move this encoder's vectors too far")
    return exact, None


def freeze(network: PaperNetwork, device: torch.device, half: torch.dtype | None) -> nn.Module:
    """With its norms folded in, and the layers that can bear it in the type `half`."""
    _fold(network)
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    layers = list(network)
    if half == torch.float16:
        flat = next(place for place, layer in enumerate(layers) if isinstance(layer, nn.Flatten))
        return nn.Sequential(_Narrow(nn.Sequential(*layers[:flat]), half), *layers[flat:])
    for block in (layer for layer in layers if isinstance(layer, Residual)):
        if half:
            # bfloat16's 8 bits are too few for the main path, but enough for what is added to it.
            block.branch = _Narrow(block.branch, half)
        elif device.type == "cpu":
            for part in cast(Iterator[nn.Sequential], block.branch.children()):
                part[0] = WinogradConvolution(cast(nn.Conv2d, part[0]))
    return network


def multiply_with_onednn(network: nn.Module) -> None:
    """A transformer's time goes on dense layers, which MKL runs at half speed on AMD's CPUs."""
    has_onednn = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    if has_onednn and torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        # A subclass may compute something else. Each layer stays, since a parent may read from it.
        for layer in (module for module in network.modules() if type(module) is nn.Linear):
            layer.forward = partial(_as_convolution, layer)  # type: ignore[method-assign]


def _as_convolution(layer: nn.Linear, x: Tensor) -> Tensor:
    if x.dim() < 3:
        # With one row for each tile, rearranging the weights would take longer than the product.
        return nn.Linear.forward(layer, x)
    image = x.reshape(1, -1, 1, layer.in_features).permute(0, 3, 1, 2)
    kernel = layer.weight[:, :, None, None]
    y = torch.mkldnn_convolution(image, kernel, layer.bias, (0, 0), (1, 1), (1, 1), 1)
    return y.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1).contiguous()


def _fold(network: nn.Module) -> None:
    """Moves spectral norm, and each batch norm that follows a layer, into the weights."""
    for module in list(filter(parametrize.is_parametrized, network.modules())):
        parametrize.remove_parametrizations(module, "weight")
    for block in [module for module in network.modules() if isinstance(module, nn.Sequential)]:
        match list(block):
            case [nn.Conv2d() as layer, nn.BatchNorm2d() as norm, *_]:
                block[0], block[1] = fuse_conv_bn_eval(layer, norm), nn.Identity()
            case [nn.Linear() as dense, nn.BatchNorm1d() as dense_norm, *_]:
                block[0], block[1] = fuse_linear_bn_eval(dense, dense_norm), nn.Identity()


class _Narrow(nn.Module):
    """Computes in `dtype`, between an input and an output in float32."""

    def __init__(self, inner: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.inner, self._dtype = inner.to(dtype), dtype

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.inner(x.to(self._dtype))
        return y.float()
