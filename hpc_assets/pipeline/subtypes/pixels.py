"""Stored subtype tiles as the networks see them, in training and in prediction alike."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from hpc_assets.lake.packs import Pack
from hpc_assets.lake.step import Work
from hpc_assets.pipeline.images.pixels import TileReader
from hpc_assets.pipeline.subtypes.cutting import stored_tiling

READER_SETTINGS = ("subtyping.stain", "subtyping_stain_target")


def subtype_reader(
    work: Work, chosen: Iterable[tuple[Pack, NDArray[np.int64]]], is_reread: bool = False
) -> TileReader:
    return TileReader(chosen, stored_tiling(work.study, work.study.subtyping.mpp), is_reread)
