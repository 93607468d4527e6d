"""Writing pixels as an Aperio-style slide."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import tifffile

from hpc_assets.slides.stain import Pixels


def write_slide(
    path: Path,
    rgb: Pixels,
    mpp: float | None,
    *,
    downsamples: Sequence[int] = (1, 4, 16),
    objective_power: float | None = None,
    tile_px: int = 256,
    quality: int = 80,
) -> None:
    """A pyramid of JPEG tiles, a level for each downsample. None leaves a value unstated."""
    height, width = rgb.shape[:2]
    stated = {"AppMag": objective_power, "MPP": mpp}
    # OpenSlide picks its reader by the first word.
    description = f"Aperio format, synthetic image\n{width}x{height} JPEG/RGB Q={quality}"
    description += "".join(f"|{name} = {v}" for name, v in stated.items() if v is not None)
    level: cv2.typing.MatLike = rgb
    with tifffile.TiffWriter(path) as tiff:
        for downsample in downsamples:
            size = (max(1, width // downsample), max(1, height // downsample))
            level = cv2.resize(level, size, interpolation=cv2.INTER_AREA)
            tiff.write(
                level,
                photometric="rgb",
                tile=(tile_px, tile_px),
                compression="jpeg",
                compressionargs={"level": quality},
                description=description,
                metadata=None,
                maxworkers=1,
            )
