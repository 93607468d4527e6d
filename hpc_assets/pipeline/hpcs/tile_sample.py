"""The sample of pinned tiles that one fold may cluster."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hpc_assets.lake.step import Work
from hpc_assets.lake.store import count_rows, read_files
from hpc_assets.pipeline.images.embeddings import TRAINING_EMBEDDINGS, read_vectors
from hpc_assets.pipeline.inputs.folds import without_held_out
from hpc_assets.pipeline.inputs.training_set import TRAINING_SET
from hpc_assets.pipeline.sampling import sample_evenly, sample_rows
from hpc_assets.progress import progress

if TYPE_CHECKING:
    from hpc_assets.atlas.voting import Voter

FEWEST_NEIGHBOURS = 2
_SCHEMA = {"patient_id": pl.String, "slide_id": pl.String, "tile_id": pl.Int32}


def sample_tiles(
    work: Work, flags: Mapping[str, Path], is_even: bool = False
) -> tuple[pl.DataFrame, NDArray[np.float32]]:
    """Tiles that are not flagged as artefacts, and their z. If `is_even`, patients count alike."""
    shards = work.shards(TRAINING_EMBEDDINGS)
    allowed = without_held_out(work, work.read(TRAINING_SET))
    # In order of content, so that file names do not decide the sample.
    slides = [
        row for row in allowed.sort("sha256")["patient_id", "slide_id"].rows() if row[1] in shards
    ]
    counts = [_count_clean(shards[slide_id], flags.get(slide_id)) for _, slide_id in slides]
    seed = [work.study.seed, work.study.fold_names.index(work.fold)]
    size, patients = work.study.atlas.tiles, [patient_id for patient_id, _ in slides]
    drawn = (
        sample_evenly(counts, patients, size, seed) if is_even else sample_rows(counts, size, seed)
    )
    chosen = zip(slides, drawn, strict=True)
    tiles, vectors = [], []
    for (patient_id, slide_id), rows in progress(chosen, len(slides), "Sampling slides"):
        if len(rows):
            ids, z = clean_vectors(shards[slide_id], flags.get(slide_id))
            tiles += [(patient_id, slide_id, tile_id) for tile_id in ids[rows]]
            vectors.append(z[rows])
    z = np.concatenate(vectors) if vectors else np.empty((0, 0), np.float32)
    return pl.DataFrame(tiles, _SCHEMA, orient="row"), z


def neighbours_in(sample_size: int, wanted: int) -> int:
    # With K near the sample's size, the largest cluster would win every vote.
    return min(wanted, max(FEWEST_NEIGHBOURS, sample_size // 10))


def voter_arrays(
    z: NDArray[np.float32], labels: NDArray[np.int32], neighbours: int
) -> dict[str, NDArray[Any]]:
    return {"z": z, "labels": labels, "neighbours": np.array([neighbours])}


def voter_of(arrays: Mapping[str, NDArray[Any]], device: str | None) -> "Voter":
    from hpc_assets.atlas.voting import Voter

    neighbours, voters = (int(arrays.get(name, [0])[0]) for name in ("neighbours", "voters"))
    return Voter(arrays["z"], arrays["labels"], neighbours, device, voters)


def clean_vectors(embeddings: Path, flags: Path | None) -> tuple[pl.Series, NDArray[np.float32]]:
    ids, z = read_vectors(embeddings)
    if flags is None:
        return ids, z
    is_clean = ~read_files([flags], "is_artefact").to_series()
    return ids.filter(is_clean), z[is_clean.to_numpy()]


def _count_clean(embeddings: Path, flags: Path | None) -> int:
    if flags is None:
        return count_rows([embeddings])
    return int(read_files([flags], (~pl.col("is_artefact")).sum()).item())
