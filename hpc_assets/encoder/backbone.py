"""A pretrained network behind its own preprocessing: from RGB / 255 to a tile's features."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hpc_assets.encoder.blueprint import Blueprint, Pooling, Preprocessing
from hpc_assets.encoder.transfer import send


class Backbone(nn.Module):
    def __init__(self, blueprint: Blueprint, model: nn.Module | None = None) -> None:
        """Without a `model`, one is built with random weights, and nothing is downloaded."""
        super().__init__()
        self.blueprint = blueprint
        self.model: Any = model or _build(blueprint)

    def forward(self, tiles: Tensor) -> Tensor:
        x = preprocess(tiles, self.blueprint.preprocessing)
        return self._of_timm(x) if self.blueprint.library == "timm" else self._of_transformers(x)

    def _of_timm(self, x: Tensor) -> Tensor:
        pooling = self.blueprint.pooling
        output: Tensor = self.model.forward_features(x) if pooling else self.model(x)
        return _pooled(output, getattr(self.model, "num_prefix_tokens", 0), pooling)

    def _of_transformers(self, x: Tensor) -> Tensor:
        model, pooling = self.model, self.blueprint.pooling
        if hasattr(model, "get_image_features"):
            if not pooling:
                return _pooled(model.get_image_features(pixel_values=x).pooler_output, 0, None)
            model = model.vision_model
        output = model(pixel_values=x).last_hidden_state
        patch_px = getattr(model.config, "patch_size", None)
        patches = (x.shape[-1] // patch_px) ** 2 if isinstance(patch_px, int) else output.shape[1]
        return _pooled(output, max(output.shape[1] - patches, 0), pooling)


def preprocess(tiles: Tensor, steps: Preprocessing) -> Tensor:
    if tiles.shape[-1] != steps.resize_px:
        # With `antialias`, torch uses Pillow's kernels, as the models' own transforms do.
        smooth = steps.interpolation != "nearest"
        mode = steps.interpolation if smooth else "nearest-exact"
        tiles = functional.interpolate(tiles, steps.resize_px, mode=mode, antialias=smooth)
    edge = round((steps.resize_px - steps.crop_px) / 2)
    tiles = tiles[..., edge : edge + steps.crop_px, edge : edge + steps.crop_px].clamp(0, 1)
    moments = torch.tensor([steps.mean, steps.sd], dtype=tiles.dtype).view(2, 3, 1, 1)
    mean, sd = send(moments, tiles.device).unbind()
    return (tiles - mean) / sd


def timm_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """timm takes activations and norms by name, but an MLP only as a class."""
    from timm import layers

    mlp = {"mlp_layer": getattr(layers, arguments["mlp_layer"])} if "mlp_layer" in arguments else {}
    return arguments | mlp | {"num_classes": 0}


def transformers_config(model_type: str, given: dict[str, Any]) -> Any:
    from transformers import AutoConfig

    return AutoConfig.for_model(model_type, **_without_code(given))


def _without_code(config: dict[str, Any]) -> dict[str, Any]:
    """These keys can have transformers download code or kernels, and run them."""
    return {
        key: _without_code(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not (key.startswith("_") or "implementation" in key or key in ("auto_map", "model_type"))
    }


def _build(blueprint: Blueprint) -> nn.Module:
    model: nn.Module
    if blueprint.library == "transformers":
        from transformers import AutoModel

        config = transformers_config(blueprint.architecture, blueprint.arguments)
        model = AutoModel.from_config(config, trust_remote_code=False)
    else:
        from timm.models import model_entrypoint

        side = blueprint.preprocessing.crop_px
        model = model_entrypoint(blueprint.architecture)(
            pretrained=False,
            pretrained_cfg_overlay={"input_size": (3, side, side)},
            **timm_arguments(blueprint.arguments),
        )
    return model


def _pooled(output: Tensor, prefix_tokens: int, pooling: Pooling | None) -> Tensor:
    if output.ndim == 2:
        return output
    if output.ndim == 4:
        if pooling:
            raise ValueError("it gives a map and no tokens, so encoder.pooling does not apply")
        return output.mean((2, 3))
    parts = (pooling or ("class" if prefix_tokens else "mean")).split("+")
    if "class" in parts and not prefix_tokens:
        raise ValueError("it has no class token for encoder.pooling to take")
    patches = output[:, prefix_tokens:]
    return torch.cat([output[:, 0] if part == "class" else patches.mean(1) for part in parts], 1)
