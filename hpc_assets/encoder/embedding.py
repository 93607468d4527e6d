"""Applying a trained network."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils import parametrize

from hpc_assets.encoder.device import autocast, inference_batch_size, inference_precision, to_device


class Embedder:
    def __init__(
        self, network: nn.Module, weights: dict[str, Tensor], device: torch.device
    ) -> None:
        network.load_state_dict(weights)
        # In evaluation mode, batch norm uses its stored moments and not the batch's.
        network.eval()
        for module in list(network.modules()):
            if parametrize.is_parametrized(module):
                parametrize.remove_parametrizations(module, "weight")
        self._network = network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._device, self._half = device, inference_precision(device)

    def batch_size(self, tile_px: int) -> int:
        return inference_batch_size(self._device, tile_px)

    def __call__(self, tiles: NDArray[np.uint8]) -> NDArray[np.float32]:
        with torch.inference_mode(), autocast(self._device, self._half):
            z: Tensor = self._network(to_device(tiles, self._device))
        return z.float().cpu().numpy()
