"""Classifiers from RGB / 255 to class logits."""

from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from hpc_assets.encoder.networks import SMALL_WIDTH, small_trunk
from hpc_assets.errors import StudyError

Start = Literal["pretrained", "random"] | Path


class Classifier(nn.Module):
    def __init__(self, trunk: nn.Module, width: int, classes: int) -> None:
        super().__init__()
        self.trunk, self.head = trunk, nn.Linear(width, classes)

    def forward(self, tiles: Tensor) -> Tensor:
        logits: Tensor = self.head(self.trunk(tiles))
        return logits


def build_classifier(name: str, classes: int, start: Start = "random", seed: int = 0) -> Classifier:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if name == "small":
            return Classifier(nn.Sequential(*small_trunk()), SMALL_WIDTH, classes)
        trunk = _TimmTrunk(_from_timm(name, start))
        return Classifier(trunk, trunk.width, classes)


class _TimmTrunk(nn.Module):
    """A timm model behind the resizing and scaling that it was trained with."""

    mean: Tensor
    sd: Tensor

    def __init__(self, model: Any) -> None:
        super().__init__()
        config = model.pretrained_cfg
        self.model, self.size = model, tuple(config["input_size"][1:])
        self.width: int = model.head_hidden_size
        self.register_buffer("mean", torch.tensor(config["mean"]).view(1, -1, 1, 1))
        self.register_buffer("sd", torch.tensor(config["std"]).view(1, -1, 1, 1))

    def forward(self, tiles: Tensor) -> Tensor:
        if tiles.shape[2:] != self.size:
            # torch has no deterministic gradient for this, but no weight lies before it.
            tiles = functional.interpolate(tiles, self.size, mode="bilinear", antialias=True)
        features: Tensor = self.model((tiles - self.mean) / self.sd)
        return features


def _from_timm(name: str, start: Start) -> nn.Module:
    import timm
    from timm.models import load_checkpoint

    try:
        model: nn.Module = timm.create_model(name, pretrained=start == "pretrained", num_classes=0)
        # timm's own loading of a file would let another network's weights pass.
        is_local = isinstance(start, Path)
        lacking = load_checkpoint(model, str(start), strict=False).missing_keys if is_local else []
    # timm passes on the errors of the hub's client, of safetensors and of torch.
    except Exception as error:
        raise _cannot_build(name, start, " ".join(str(error).split())[:300]) from error
    if lacking:
        raise _cannot_build(name, start, f"it lacks {len(lacking)} tensors, such as {lacking[0]}")
    return model


def _cannot_build(name: str, start: Start, cause: str) -> StudyError:
    source = f"the weights in {start}" if isinstance(start, Path) else f"{start} weights"
    return StudyError(
        f"timm cannot build '{name}' with {source}: {cause.rstrip('.')}. Check subtyping.network. "
        "Without internet access, name a file of that network's weights as subtyping.weights."
    )
