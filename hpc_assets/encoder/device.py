"""The device, its precision, and moving tiles onto it."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hpc_assets.encoder.transfer import send_beside
from hpc_assets.errors import StudyError


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda":
        if (device.index or 0) >= torch.cuda.device_count():
            raise StudyError(
                f"compute.device is '{name}', but torch finds {torch.cuda.device_count()} GPUs. "
                "Set it to 'auto' in study.yaml, or check the driver."
            )
        torch.backends.cudnn.deterministic = True
    return device


def half_precision(device: torch.device, precision: str = "auto") -> torch.dtype | None:
    """The type for training in mixed precision, or None to stay in float32."""
    if device.type != "cuda" or precision == "float32":
        return None
    # Cards before Ampere (capability 8) only emulate bfloat16.
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16


def inference_precision(device: torch.device, precision: str = "auto") -> torch.dtype | None:
    """bfloat16's 8 bits would blur the distances between close tiles; float16 has 11."""
    return torch.float16 if half_precision(device, precision) else None


def has_native_bfloat16() -> bool:
    """Without these instructions, a CPU emulates it, and is slower than in float32."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()  # type: ignore[no-untyped-call]


def allow_tensor_float(device: torch.device, precision: str) -> None:
    """Unless it is told not to, cuDNN rounds a float32 convolution's inputs to 11 bits."""
    if device.type == "cuda":
        torch.backends.cudnn.allow_tf32 = precision != "float32"


def inference_batch_size(device: torch.device, tile_px: int) -> int:
    """Small on a CPU, where activations should stay in the cache."""
    pixels = 2**19 if device.type == "cpu" else 2**23
    return max(1, pixels // tile_px**2)


def autocast(device: torch.device, dtype: torch.dtype | None) -> torch.autocast:
    # A weight's cast that was cached outside a CUDA graph would never be renewed.
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


def to_device(tiles: NDArray[np.uint8], device: torch.device) -> Tensor:
    """N x H x W x 3 bytes as N x 3 x H x W in [0, 1]. Bytes are a quarter of the transfer."""
    return send_beside(tiles, device).permute(0, 3, 1, 2) / 255
