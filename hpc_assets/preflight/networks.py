"""The study's networks with random weights, to be timed. No weights are downloaded."""

from typing import Any

import torch

from hpc_assets.encoder.backbone import Backbone
from hpc_assets.encoder.blueprint import Blueprint, Preprocessing
from hpc_assets.encoder.fetching import Wanted, read_config
from hpc_assets.encoder.known import KNOWN, canonical_name
from hpc_assets.encoder.networks import build_network
from hpc_assets.errors import NotEstimableError
from hpc_assets.pipeline.images.pretrained import wanted_model
from hpc_assets.preflight.timing import Network
from hpc_assets.study.model import Study
from hpc_assets.subtypes.networks import build_classifier

# Filling a larger one would take gigabytes, and its time is that of its matrix products.
_MOST_BYTES_BUILT = 200_000_000


def encoder_network(study: Study, blueprint: Blueprint | None, device: torch.device) -> Network:
    settings, tile_px = study.encoder, study.tiling.tile_px
    if settings.is_trained:
        return Network(
            build_network(settings.network, tile_px, settings.dimensions), tile_px, device
        )
    try:
        blueprint = blueprint or _blueprint(wanted_model(settings))
        with torch.device("meta"):
            ghost = Network(Backbone(blueprint), tile_px, device)
        is_large = ghost.weight_bytes > _MOST_BYTES_BUILT
        return ghost if is_large else Network(Backbone(blueprint), tile_px, device)
    # timm and transformers raise errors of every kind, and a run may still load the model.
    except Exception as error:
        raise NotEstimableError(f"{settings.network} cannot be built for a timing") from error


def subtype_network(study: Study, device: torch.device) -> Network:
    s = study.subtyping
    return Network(build_classifier(s.network, 2), min(s.tile_px, s.stored_px), device)


def _blueprint(wanted: Wanted) -> Blueprint:
    """With the model's shape and input size, which are all that its speed depends on."""
    import timm

    config, known = read_config(wanted), KNOWN.get(canonical_name(wanted.network))
    if "model_type" in config and "architecture" not in config:
        side = wanted.input_px or config.get("vision_config", config).get("image_size", 224)
        return Blueprint("transformers", config["model_type"], config, _at(side), wanted.pooling)
    name = known.architecture if known else wanted.source.removeprefix("timm/")
    arguments: dict[str, Any] = config.get("model_args") or {}
    arguments |= (known.arguments if known else {}) | wanted.options
    if known:
        side = known.preprocessing.crop_px
    elif config:
        side = config.get("pretrained_cfg", config)["input_size"][-1]
    else:
        side = timm.get_pretrained_cfg_value(name, "input_size")[-1]  # type: ignore[index]
    side = wanted.input_px or side
    arguments |= {"img_size": side} if "img_size" in arguments else {}
    architecture = config.get("architecture") or name.partition(".")[0]
    pooling = wanted.pooling or (known.pooling if known else None)
    return Blueprint("timm", architecture, arguments, _at(side), pooling)


def _at(side: int) -> Preprocessing:
    return Preprocessing(side, side, "bicubic", (0, 0, 0), (1, 1, 1))
