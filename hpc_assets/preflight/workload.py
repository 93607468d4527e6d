"""The work that a run has yet to do for the HPCs, in tiles and pixels."""

from dataclasses import dataclass, field

from hpc_assets.encoder.blueprint import Blueprint
from hpc_assets.lake.commit import Address, Stored
from hpc_assets.lake.files import digest
from hpc_assets.lake.graph import Graph
from hpc_assets.lake.packs import Pack
from hpc_assets.lake.step import Work, settings_of
from hpc_assets.lake.store import Lake
from hpc_assets.pipeline.images.embeddings import embeddings_recipe
from hpc_assets.pipeline.images.features import features_recipe
from hpc_assets.pipeline.images.model_file import Description, read_description
from hpc_assets.pipeline.inputs.intake import SLIDES
from hpc_assets.preflight.findings import Findings
from hpc_assets.preflight.fits import Fits
from hpc_assets.preflight.tile_counts import SlideTiles, count_tiles
from hpc_assets.study.model import Study

Cohorts = dict[str, list[SlideTiles]]


@dataclass
class Cutting:
    tiles: float = 0
    pixels_read: float = 0
    pixels_stored: float = 0

    def add(self, tiles: float, tile_px: int, pixels_read: float) -> None:
        self.tiles += tiles
        self.pixels_read += pixels_read
        self.pixels_stored += tiles * tile_px**2


@dataclass
class Workload:
    cutting: Cutting = field(default_factory=Cutting)
    imported_tiles: float = 0
    imported_bytes: int = 0
    encoder_steps: int = 0
    batch_size: int = 0
    embedded: float = 0
    """Tiles that pass through the encoder."""
    vectors: float = 0
    """Tiles that get an embedding, from the encoder or from stored features."""
    atlas_tiles: int = 0
    searches: float = 0
    """Tiles whose neighbours are found, once for each atlas."""
    fits_encoder: bool = False
    blueprint: Blueprint | None = None
    """Of a pretrained network that the lake has."""


def tiles_by_cohort(lake: Lake, study: Study, found: Findings) -> Cohorts:
    cohorts = {}
    for name in study.cohorts:
        if (usable := found.rows(SLIDES, name).filter(status="pending")).height:
            work = Work(study, lake, Address(SLIDES.name, name), {}, None, lake.root, refit=False)
            cohorts[name] = count_tiles(work, usable)
    return cohorts


def hpc_workload(lake: Lake, graph: Graph, fits: Fits, cohorts: Cohorts) -> Workload:
    study, load = graph.study, Workload(fits_encoder=not fits.has("encoder"))
    (commit,) = fits.kept("encoder").values()
    encoder = commit.tables["encoder"] if commit else None
    network = _pretrained_network(lake, study, encoder)
    load.blueprint = network.blueprint if network else None
    tiling = study.tiling
    # By their keys, so that a stopped run's slides count as done.
    of_vectors = embeddings_recipe(study, encoder.key if encoder else None)
    of_features = features_recipe(study, network.network_key if network else None)

    for name, slides in cohorts.items():
        labelled = [
            fits.applied_to(Address("tile_hpcs", name, fold), "atlas") for fold in study.fold_names
        ]
        for slide in slides:
            if not slide.is_packed and slide.file.features:
                load.imported_tiles += slide.tiles
                load.imported_bytes += slide.file_bytes
            elif not slide.is_packed:
                area = slide.tiles * (tiling.tile_px * tiling.mpp) ** 2
                load.cutting.add(slide.tiles, tiling.tile_px, slide.pixels_read(area, tiling.mpp))
            folder = lake.root / "tables/embeddings" / digest(of_vectors, slide.pack.key)
            if has_vectors := any(folder.glob("*.parquet")):
                load.searches += slide.tiles * sum(slide.slide_id not in each for each in labelled)
            else:
                load.vectors += slide.tiles
                load.searches += slide.tiles * len(labelled)
            stored = Pack(lake.root, digest(of_features, slide.pack.key))
            if not (has_vectors or slide.file.features or stored.exists()):
                load.embedded += slide.tiles

    pinned = round(sum(slide.tiles for slide in cohorts.get(study.discovery, ())))
    load.atlas_tiles = min(study.atlas.tiles, pinned or study.atlas.tiles)
    if not fits.has("atlas"):
        load.searches += min(study.atlas.tiles, pinned) * len(study.fold_names)
    if load.fits_encoder and study.encoder.is_trained and pinned:
        s, tiles = study.encoder, min(study.encoder.tiles, pinned)
        load.batch_size = min(s.batch_size, tiles)
        steps = s.epochs * (tiles // load.batch_size)
        load.encoder_steps = min(steps, s.max_steps or steps)
    return load


def _pretrained_network(lake: Lake, study: Study, encoder: Stored | None) -> Description | None:
    """The fitted one, or else one of the same name that an earlier or a stopped run fetched."""
    if not study.encoder.is_pretrained:
        return None
    if encoder:
        return read_description(lake.root / str(encoder.model))
    files, head = list(lake.root.glob("scratch/*/network")), lake.head(Address("encoder"))
    wanted = settings_of(study, ["encoder"])["encoder"]
    if head and head.settings["encoder"] == wanted and lake.is_intact(head):
        files.append(lake.root / str(head.tables["encoder"].model))
    found = map(read_description, files)
    return next((each for each in found if each.kind.encoder == study.encoder.network), None)
