"""What a slide says about itself, and whether its pixel size can be trusted."""

from dataclasses import dataclass
from pathlib import Path

import openslide

from hpc_assets.slides.files import UNSUPPORTED_FORMATS

MAX_SIDE_PX = 1_000_000
# A level this much coarser than the target still serves: a 0.252 um/px scan's 4x level is 1.008.
LEVEL_TOLERANCE = 1.05
_FINEST_REAL_MPP = 0.05
_STATE_MPP = "Give the true value in the manifest's `mpp` column."


class BadSlideError(Exception):
    """This slide cannot be used. The message is the reason, with the next step."""


@dataclass(frozen=True)
class Header:
    width: int
    height: int
    mpp_x: float | None
    mpp_y: float | None
    objective_power: float | None


def open_slide(path: Path) -> openslide.OpenSlide:
    if name := UNSUPPORTED_FORMATS.get(path.suffix.lower()):
        raise BadSlideError(f"{name} is not supported. Convert the slide to a tiled TIFF or SVS.")
    try:
        return openslide.OpenSlide(path)
    except openslide.OpenSlideError as error:
        kind = "".join(path.suffixes[-2:]) if ".ome." in path.name.lower() else path.suffix
        raise BadSlideError(
            f"OpenSlide cannot open this {kind} file ({error}). "
            "If it is cut short, copy it again; otherwise convert it to a tiled TIFF or SVS."
        ) from error


def read_header(path: Path) -> Header:
    with open_slide(path) as slide:
        width, height = slide.dimensions
        names = ("openslide.mpp-x", "openslide.mpp-y", "openslide.objective-power")
        mpp_x, mpp_y, power = (float(slide.properties.get(name, 0)) or None for name in names)
    if max(width, height) > MAX_SIDE_PX:
        raise BadSlideError(
            f"{width:,} x {height:,} px is past the limit of {MAX_SIDE_PX:,} a side. Split it."
        )
    return Header(width, height, mpp_x, mpp_y, power)


def true_mpp(header: Header, stated: float | None, target: float) -> float:
    """The level-0 pixel size: the user's if `stated`, or else the header's, if it is credible."""
    mpp = stated if stated is not None else _header_mpp(header)
    if not mpp >= _FINEST_REAL_MPP:
        raise BadSlideError(f"A pixel size of {mpp:.3g} um is not credible. {_STATE_MPP}")
    if mpp > target * LEVEL_TOLERANCE:
        raise BadSlideError(
            f"A pixel size of {mpp:.3g} um is coarser than tiling.mpp ({target:.3g}), and slides "
            "are not upsampled. Use a finer scan, or correct it in the manifest's `mpp` column."
        )
    return mpp


def _header_mpp(header: Header) -> float:
    x, y, power = header.mpp_x, header.mpp_y or header.mpp_x, header.objective_power
    if x is None or y is None:
        raise BadSlideError(f"The slide states no pixel size. {_STATE_MPP}")
    if abs(x / y - 1) > 0.02:
        raise BadSlideError(f"Pixels are not square ({x:.3g} x {y:.3g} um). Export it again.")
    # Most scanners give 10 / power, but a 20x lens with a fine camera reaches 0.17 um.
    if power and not 3 <= x * power <= 16:
        raise BadSlideError(
            f"A pixel size of {x:.3g} um is at odds with the {power:g}x objective. {_STATE_MPP}"
        )
    return (x + y) / 2
