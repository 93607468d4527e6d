"""Running a training loop on stored tiles, with progress and checkpoints."""

import time
from typing import TYPE_CHECKING

from hpc_assets.lake.files import write_atomically
from hpc_assets.lake.step import Work
from hpc_assets.pipeline.images.pixels import TileReader
from hpc_assets.progress import log, progress

if TYPE_CHECKING:
    from hpc_assets.encoder.loop import Loop


def train(work: Work, loop: "Loop", tiles: TileReader, name: str) -> None:
    """To the last step, from the checkpoint of this `name` if the step was stopped before."""
    from safetensors.torch import load, save

    checkpoint = work.scratch / f"{name}.safetensors"
    if checkpoint.exists():
        loop.resume(load(checkpoint.read_bytes()))
        log.info(f"Resuming after step {len(loop.losses):,}")
    remaining = loop.schedule.steps - len(loop.losses)
    losses = loop.train(tiles.batches(loop.remaining_batches()))
    saved_at = time.monotonic()
    for _ in progress(losses, remaining, "Training steps", lambda loss: f", loss {loss:.2f}"):
        if time.monotonic() - saved_at >= work.study.compute.checkpoint_seconds:
            write_atomically(checkpoint, save(loop.checkpoint()))
            saved_at = time.monotonic()
