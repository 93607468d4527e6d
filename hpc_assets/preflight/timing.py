"""Short timings on this machine, with random weights and made-up tiles."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from hpc_assets.encoder.augment import Views, random_views
from hpc_assets.encoder.device import autocast, half_precision
from hpc_assets.encoder.embedding import Embedder
from hpc_assets.slides.stain import Colour, reinhard
from hpc_assets.study.compute import available_cores
from hpc_assets.study.settings import Tiling

_SECONDS = 0.2
_FLOPS_IN_A_BATCH = {"cpu": 2e10, "cuda": 2e12}
# A training pass is one forward and about two backward.
_PASSES_IN_TRAINING = 3


class Rate(NamedTuple):
    """For one tile."""

    seconds: float
    flops: float


class Network:
    """One on torch's `meta` device has no weights, and is timed by its arithmetic."""

    def __init__(self, module: nn.Module, tile_px: int, device: torch.device) -> None:
        self._tile_px, self._device = tile_px, device
        self._is_ghost = next(module.parameters()).is_meta
        self._module = module
        if not self._is_ghost:
            module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.weight_bytes = 4 * sum(each.numel() for each in module.parameters())
        self._flops, self.width = self._count()

    def applying(self, precision: str = "auto") -> Rate:
        """The module cannot be trained after this."""
        if self._is_ghost:
            return Rate(self._flops / _matrix_flops(self._device), self._flops)
        side = self._tile_px
        embed = Embedder(self._module, side, self._device, precision)
        count = embed.batch_size if embed.half else self._batch_size(embed.batch_size, self._flops)
        tiles = np.random.default_rng(0).integers(256, size=(count, side, side, 3), dtype=np.uint8)
        batches = [tiles] * (torch.get_num_threads() if self._device.type == "cpu" else 1)
        seconds = _seconds(lambda: list(embed.each(batches)))
        return Rate(seconds / (count * len(batches)), self._flops)

    def training(self, batch_size: int, views: Views) -> Rate:
        """For one view of the tile."""
        flops = _PASSES_IN_TRAINING * self._flops * views.size**2
        shape = (self._batch_size(batch_size, flops), self._tile_px, self._tile_px, 3)
        pixels = torch.rand(shape, generator=torch.Generator())
        tiles, rng = pixels.permute(0, 3, 1, 2).to(self._device), torch.Generator()

        def step() -> None:
            seen = random_views(tiles, views, rng).contiguous(memory_format=torch.channels_last)
            with autocast(self._device, half_precision(self._device)):
                loss = self._module.train()(seen).float().square().mean()
            loss.backward()
            loss.item()

        return Rate(_seconds(step) / len(tiles), flops)

    def _batch_size(self, most: int, flops: float) -> int:
        return max(2, min(most, int(_FLOPS_IN_A_BATCH[self._device.type] / flops)))

    def _count(self) -> tuple[float, int]:
        """The arithmetic of its convolutions and dense layers, and the width of its output."""
        counts = []

        def count(layer: Any, _: object, output: Tensor) -> None:
            counts.append(2 * output.numel() * layer.weight[0].numel())

        layers = (m for m in self._module.modules() if isinstance(m, nn.Conv2d | nn.Linear))
        hooks = [layer.register_forward_hook(count) for layer in layers]
        side, device = self._tile_px, "meta" if self._is_ghost else self._device
        with torch.no_grad():
            output = self._module.eval()(torch.zeros(1, 3, side, side, device=device))
        for hook in hooks:
            hook.remove()
        return sum(counts), output.shape[1]


def decoding_seconds(settings: Tiling) -> float:
    """To decode one stored tile and normalise its stain."""
    side, rng = settings.tile_px, np.random.default_rng(0)
    tile = cv2.blur(rng.integers(0, 256, (side, side, 3), np.uint8), (3, 3))
    _, jpeg = cv2.imencode(".jpg", tile, [cv2.IMWRITE_JPEG_QUALITY, settings.jpeg_quality])
    target = Colour(np.array(settings.stain_mean), np.array(settings.stain_sd))

    def decode() -> None:
        pixels = np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR_RGB), np.uint8)
        if settings.stain != "none":
            reinhard(pixels, target, settings.stain_max_gain)

    return _seconds(decode)


def search_seconds(atlas_tiles: int, dimensions: int, neighbours: int) -> float:
    """For one tile's vote on the CPU. The time grows with the atlas, of which a part is timed."""
    from hpc_assets.atlas.voting import Voter

    rows, rng = min(atlas_tiles, 5_000_000 // dimensions), np.random.default_rng(0)
    counts = (rows, 512 * len(available_cores()))
    reference, queries = (rng.standard_normal((n, dimensions), np.float32) for n in counts)
    vote = Voter(reference, np.zeros((rows, 1), np.int32), max(1, min(neighbours, rows // 10)))
    return _seconds(lambda: vote(queries)) / len(queries) * atlas_tiles / rows


def _matrix_flops(device: torch.device) -> float:
    side = 1024 if device.type == "cpu" else 8192
    matrix = torch.ones(side, side, device=device, dtype=half_precision(device))
    return 2 * side**3 / _seconds(lambda: (matrix @ matrix)[0, 0].item())


def _seconds(work: Callable[[], object]) -> float:
    """The mean of the calls after the first, which also sets things up."""
    work()
    started, calls = time.perf_counter(), 0
    while (spent := time.perf_counter() - started) < _SECONDS or not calls:
        work()
        calls += 1
    return spent / calls
