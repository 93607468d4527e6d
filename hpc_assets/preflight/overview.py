"""A slide's number of tiles, judged from a level that is coarser than the one they are cut from."""

from pathlib import Path
from typing import NamedTuple

from openslide import OpenSlideError

from hpc_assets.slides.grid import Block, coarsest_level, lay_grid, read_box
from hpc_assets.slides.header import BadSlideError, Header, open_slide
from hpc_assets.slides.quality import tissue_mask
from hpc_assets.study.settings import Tiling

_PX_PER_TILE = 6
_LEAST_PX_PER_TILE = 2
_MOST_PIXELS = 50_000_000


class Glance(NamedTuple):
    path: Path
    level: int
    tile_size: int
    """In level-0 pixels."""
    settings: Tiling


def plan_glance(path: Path, header: Header, mpp: float, settings: Tiling) -> Glance | None:
    """None if the slide has no such level, or only one that is too coarse or too large."""
    downsamples, size = header.downsamples, round(settings.tile_px * settings.mpp / mpp)
    of_tiles = coarsest_level(downsamples, settings.mpp / mpp)
    level = max(coarsest_level(downsamples, size / _PX_PER_TILE), of_tiles + 1)
    if level >= len(downsamples) or size / downsamples[level] < _LEAST_PX_PER_TILE:
        return None
    pixels = header.width * header.height / downsamples[level] ** 2
    return Glance(path, level, size, settings) if pixels <= _MOST_PIXELS else None


def tissue_tiles(glance: Glance) -> int | None:
    """None if the level cannot be read, which tiling may get round."""
    settings, tiles = glance.settings, 0
    try:
        with open_slide(glance.path) as slide:
            downsample = slide.level_downsamples[glance.level]
            for part in lay_grid(slide, glance.tile_size).blocks(downsample):
                pixels = read_box(slide, part.box(downsample), glance.level, None)
                tissue = tissue_mask(pixels, settings.background_luma, settings.min_chroma)
                shares = Block(part, downsample, pixels).shares(tissue)
                tiles += int((shares >= 1 - settings.max_background).sum())
    except (BadSlideError, OpenSlideError):
        return None
    return tiles
