"""The trained classifiers, applied to each slide once."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hpc_assets.errors import StudyError
from hpc_assets.lake.files import digest
from hpc_assets.lake.packs import Pack
from hpc_assets.lake.step import Work, settings_of
from hpc_assets.lake.store import read_files
from hpc_assets.pipeline.subtypes.model import SUBTYPE_MODEL
from hpc_assets.pipeline.subtypes.pixels import READER_SETTINGS, subtype_reader
from hpc_assets.pipeline.subtypes.tables import SUBTYPE_CLASSES, SUBTYPE_TILES
from hpc_assets.pipeline.subtypes.training_set import class_names

if TYPE_CHECKING:
    import torch

    from hpc_assets.subtypes.networks import Classifier

PREDICTION_VERSION = 1
MODELS = (SUBTYPE_MODEL, SUBTYPE_CLASSES)
ENSEMBLE_SETTINGS = (*READER_SETTINGS, "subtyping.network")


class Ensembles:
    """A `fold` names the one model that left it out, and None all of a variant's models."""

    def __init__(self, work: Work) -> None:
        self._work, self.classes = work, class_names(work)
        self._loaded: dict[str, Classifier] = {}

    @cached_property
    def device(self) -> "torch.device":
        from hpc_assets.encoder.device import choose_device

        return choose_device(self._work.study.compute.device)

    def key(self, variant: str, fold: str | None) -> str:
        settings = settings_of(self._work.study, ENSEMBLE_SETTINGS)
        hashes = self._models(variant, fold)["sha256"].to_list()
        return digest(PREDICTION_VERSION, hashes, self.classes, settings)

    def networks(self, variant: str, fold: str | None) -> list["Classifier"]:
        # One variant at a time stays in memory.
        own = self._models(variant, None)["file"].to_list()
        self._loaded = {file: network for file, network in self._loaded.items() if file in own}
        files = self._models(variant, fold)["file"].to_list()
        self._loaded |= {file: self._load(file) for file in files if file not in self._loaded}
        return [self._loaded[file] for file in files]

    def predict(self, variant: str, fold: str | None, slide_id: str, pack_key: str) -> Path:
        """The slide's rows of `subtype_tiles`."""
        work = self._work
        return work.lake.shard(
            SUBTYPE_TILES,
            digest(self.key(variant, fold), pack_key),
            {"cohort": work.cohort, "slide_id": slide_id},
            lambda: self._predict(self.networks(variant, fold), slide_id, pack_key),
        )

    def batch_size(self) -> int:
        from hpc_assets.encoder.device import inference_batch_size

        settings = self._work.study.subtyping
        # A timm network enlarges small tiles to its own input size.
        side = min(settings.tile_px, settings.stored_px) if settings.network == "small" else 299
        return inference_batch_size(self.device, side)

    def _models(self, variant: str, fold: str | None) -> pl.DataFrame:
        models = self._work.read(SUBTYPE_MODEL).filter(variant=variant)
        return models if fold is None else models.filter(fold=fold)

    def _load(self, file: str) -> "Classifier":
        import torch
        from safetensors.torch import load_file

        from hpc_assets.encoder.loop import part
        from hpc_assets.subtypes.networks import build_classifier

        network = build_classifier(self._work.study.subtyping.network, len(self.classes))
        network.load_state_dict(part(load_file(self._work.lake.root / file), "network.classifier."))
        network.eval().requires_grad_(False).to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return network

    def _predict(self, networks: list["Classifier"], slide_id: str, pack_key: str) -> pl.DataFrame:
        from hpc_assets.subtypes.prediction import probabilities

        pack = Pack(self._work.lake.root, pack_key)
        tiles = pack.index().select("tile_id", "x", "y", "size", "grid_row", "grid_column")
        reader = subtype_reader(self._work, [(pack, np.arange(tiles.height))])
        batches = reader.in_order(self.batch_size(), f"Batches of {slide_id}")
        found = np.concatenate([probabilities(networks, batch, self.device) for batch in batches])
        if not np.isfinite(found).all():
            raise StudyError(
                f"The subtype model overflowed on slide {slide_id}. Set compute.device to cpu, or "
                "lower subtyping.learning_rate in study.yaml."
            )
        return tiles.with_columns(
            subtype=pl.Series(self.classes).gather(found.argmax(axis=1)),
            confidence=found.max(axis=1),
            probabilities=found,
        )


def read_probabilities(shard: Path) -> NDArray[np.float32]:
    column = read_files([shard], "probabilities").to_series()
    return column.explode().to_numpy().reshape(len(column), -1)
