"""All that is needed to build a pretrained network again, without its source."""

from dataclasses import dataclass
from typing import Any, Literal

Pooling = Literal["class", "mean", "class+mean"]
Channels = tuple[float, float, float]


@dataclass(frozen=True)
class Preprocessing:
    """A tile is resized, cut to its centre, and standardised."""

    resize_px: int
    crop_px: int
    interpolation: Literal["bilinear", "bicubic", "nearest"]
    mean: Channels
    sd: Channels


@dataclass(frozen=True)
class Blueprint:
    library: Literal["timm", "transformers"]
    architecture: str
    arguments: dict[str, Any]
    """timm's keyword arguments, or a transformers configuration."""
    preprocessing: Preprocessing
    pooling: Pooling | None
    """None for the model's own."""
