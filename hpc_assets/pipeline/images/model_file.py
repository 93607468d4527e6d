"""The file of an encoder that is not trained here: any network's weights, and the projection."""

import hashlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError
from safetensors import safe_open
from safetensors.numpy import save

from hpc_assets.encoder.blueprint import Blueprint
from hpc_assets.encoder.projection import Projection
from hpc_assets.errors import StudyError
from hpc_assets.inputs.feature_kind import FeatureKind
from hpc_assets.lake.files import digest

Weights = dict[str, NDArray[Any]]

_NETWORK, _PROJECTION = "network.", "projection."


class Description(BaseModel, frozen=True):
    kind: FeatureKind
    blueprint: Blueprint | None = None
    """None if all features are imported."""
    network_key: str | None = None
    """It leaves the projection out, so a refit computes no slide's features again."""


def describe(kind: FeatureKind, blueprint: Blueprint, weights: Weights) -> Description:
    hashes = {name: hashlib.sha256(each.tobytes()).hexdigest() for name, each in weights.items()}
    return Description(
        kind=kind, blueprint=blueprint, network_key=digest(asdict(blueprint), hashes)
    )


def model_bytes(description: Description, weights: Weights, projection: Projection | None) -> bytes:
    arrays = {_NETWORK + name: each for name, each in weights.items()}
    if projection:
        arrays |= {_PROJECTION + name: each for name, each in projection._asdict().items()}
    return save(arrays, {"description": description.model_dump_json()})


def read_description(path: Path) -> Description:
    with safe_open(path, "numpy") as file:
        text = (file.metadata() or {}).get("description", "")
    try:
        return Description.model_validate_json(text)
    except ValidationError as error:
        raise StudyError(
            f"{path} does not describe its encoder in a form that this version reads. If it came "
            "from a bundle, upgrade hpc-assets or export it again."
        ) from error


def read_weights(path: Path) -> Weights:
    return _part(path, _NETWORK)


def read_projection(path: Path) -> Projection:
    return Projection(**_part(path, _PROJECTION))


def _part(path: Path, prefix: str) -> Weights:
    with safe_open(path, "numpy") as file:
        names = [name for name in file.offset_keys() if name.startswith(prefix)]
        return {name.removeprefix(prefix): file.get_tensor(name) for name in names}
