"""The time and the disk that the remaining work would take. docs/preflight.md has the rates."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hpc_assets.errors import NotEstimableError, StudyError
from hpc_assets.pipeline.images.pixels import MOST_THREADS
from hpc_assets.pipeline.subtypes.cutting import stored_tiling
from hpc_assets.preflight.subtype_workload import SubtypeWorkload
from hpc_assets.preflight.workload import Cutting, Workload
from hpc_assets.study.compute import available_cores
from hpc_assets.study.model import Study
from hpc_assets.study.settings import Tiling

if TYPE_CHECKING:
    import torch

    from hpc_assets.preflight.timing import Rate

GPU_FLOPS = 19.5e12
"""The float32 peak on NVIDIA's A100 data sheet."""

_SECONDS_PER_TILE_CUT = 0.2e-3
_SECONDS_PER_PIXEL_READ = 0.01e-6
_SECONDS_PER_PIXEL_STORED = 0.015e-6
_BYTES_PER_PIXEL_STORED = 0.75
_INDEX_BYTES_PER_TILE = 100
_LABEL_BYTES_PER_RESOLUTION = 6


@dataclass(frozen=True)
class Cost:
    task: str
    amount: float
    unit: str
    disk: float
    seconds: float | None
    """None if it is not known."""
    projected: float | None = None
    """Its seconds on a GPU, if one would help."""


class Pricing:
    def __init__(self, study: Study) -> None:
        self._study, self._cores = study, len(available_cores())
        self.device_name: str | None = None
        """Known once a network has been timed."""
        self.is_on_cpu = True

    def of_hpcs(self, load: Workload) -> Iterator[Cost]:
        study = self._study
        if load.cutting.tiles:
            yield self._cutting("Cut tiles", load.cutting)
        if load.imported_tiles:
            disk = load.imported_bytes + load.imported_tiles * _INDEX_BYTES_PER_TILE
            yield Cost("Copy features", load.imported_tiles, "tiles", disk, None)
        if load.embedded or load.encoder_steps:
            yield from self._encoding(load)
        if load.searches:
            from hpc_assets.preflight.timing import search_seconds

            dimensions = study.encoder.dimensions
            disk = load.vectors * 4 * dimensions
            disk += load.searches * len(study.atlas.resolutions) * _LABEL_BYTES_PER_RESOLUTION
            each = search_seconds(load.atlas_tiles, dimensions, study.atlas.neighbours)
            yield Cost("Assign HPCs", load.searches, "searches", disk, load.searches * each)

    def of_subtypes(self, load: SubtypeWorkload) -> Iterator[Cost]:
        study, s = self._study, self._study.subtyping
        if load.cutting.tiles:
            yield self._cutting("Cut subtype tiles", load.cutting)
        if not (load.trained or load.scored):
            return
        from hpc_assets.encoder.augment import Views
        from hpc_assets.preflight.networks import subtype_network

        try:
            network = subtype_network(study, self._device())
        except StudyError:
            yield Cost("Train and call subtypes", load.scored, "passes", 0, None)
            return
        if load.trained:
            rate = network.training(s.batch_size, Views((1, 1), 1, s.jitter, 1, 0))
            disk, times = load.models * network.weight_bytes, self._times(load.trained, rate)
            yield Cost("Train subtype models", load.models * s.steps, "steps", disk, *times)
        if load.scored:
            rate = network.applying(study.compute.precision)
            times = self._times(load.scored, rate, stored_tiling(study, s.mpp))
            yield Cost("Call subtypes", load.scored, "passes", 0, *times)

    def _cutting(self, task: str, cut: Cutting) -> Cost:
        seconds = cut.tiles * _SECONDS_PER_TILE_CUT + cut.pixels_read * _SECONDS_PER_PIXEL_READ
        seconds += cut.pixels_stored * _SECONDS_PER_PIXEL_STORED
        disk = cut.pixels_stored * _BYTES_PER_PIXEL_STORED + cut.tiles * _INDEX_BYTES_PER_TILE
        workers = min(self._study.compute.worker_count, self._cores)
        return Cost(task, cut.tiles, "tiles", disk, seconds / workers)

    def _encoding(self, load: Workload) -> Iterator[Cost]:
        from hpc_assets.encoder.augment import Views
        from hpc_assets.preflight.networks import encoder_network

        s = self._study.encoder
        try:
            network = encoder_network(self._study, load.blueprint, self._device())
        except NotEstimableError:
            yield Cost("Embed tiles", load.embedded, "tiles", 0, None)
            return
        disk = network.weight_bytes * load.fits_encoder
        if load.encoder_steps:
            chances = (s.jitter_probability, s.grey_probability)
            views = Views(s.crop_area, s.view_size, s.jitter, *chances, s.focus_jitter)
            seen = 2 * load.encoder_steps * load.batch_size
            times = self._times(seen, network.training(load.batch_size, views))
            yield Cost("Train the encoder", load.encoder_steps, "steps", disk, *times)
            disk = 0
        stored = load.embedded * 4 * network.width * s.is_pretrained
        rate = network.applying(self._study.compute.precision)
        times = self._times(load.embedded, rate, self._study.tiling)
        yield Cost("Embed tiles", load.embedded, "tiles", disk + stored, *times)

    def _times(
        self, tiles: float, rate: "Rate", decoded: Tiling | None = None
    ) -> tuple[float, float | None]:
        """Here and on a GPU. Tiles are decoded beside a GPU's work, and in turn with a CPU's."""
        from hpc_assets.preflight.timing import decoding_seconds

        feed = decoding_seconds(decoded) / min(self._cores, MOST_THREADS) if decoded else 0
        if not self.is_on_cpu:
            return tiles * max(rate.seconds, feed), None
        return tiles * (rate.seconds + feed), tiles * max(rate.flops / GPU_FLOPS, feed)

    def _device(self) -> "torch.device":
        """The study's own or, if this machine lacks that, the best that it has."""
        import torch

        from hpc_assets.encoder.device import choose_device

        try:
            device = choose_device(self._study.compute.device)
        except StudyError:
            device = choose_device("auto")
        self.is_on_cpu, threads = device.type == "cpu", torch.get_num_threads()
        self.device_name = (
            f"this machine's CPU, on {threads} thread{'s' * (threads > 1)}"
            if self.is_on_cpu
            else f"one {torch.cuda.get_device_name(device)}"
        )
        return device
