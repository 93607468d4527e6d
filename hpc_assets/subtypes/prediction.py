"""Applying trained classifiers to a batch of tiles."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray

from hpc_assets.encoder.device import allow_tensor_float, autocast, inference_precision, to_device
from hpc_assets.subtypes.networks import Classifier


def probabilities(
    members: Sequence[Classifier],
    tiles: NDArray[np.uint8],
    device: torch.device,
    precision: str = "auto",
) -> NDArray[np.float32]:
    """Tiles by classes: the mean over the ensemble's members."""
    pixels = to_device(tiles, device)
    with _applying(device, precision):
        each = [member(pixels).float().softmax(dim=1) for member in members]
    return torch.stack(each).mean(dim=0).cpu().numpy()


def features(
    member: Classifier, tiles: NDArray[np.uint8], device: torch.device, precision: str = "auto"
) -> NDArray[np.float32]:
    with _applying(device, precision):
        found: torch.Tensor = member.trunk(to_device(tiles, device))
    return found.float().cpu().numpy()


@contextmanager
def _applying(device: torch.device, precision: str) -> Iterator[None]:
    allow_tensor_float(device, precision)
    with torch.inference_mode(), autocast(device, inference_precision(device, precision)):
        yield
