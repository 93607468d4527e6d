"""What each slide's file says about itself, as a table."""

import math

from hpc_assets.lake.schema import Column, Table
from hpc_assets.pipeline import columns as c
from hpc_assets.slides.header import Header
from hpc_assets.slides.icc import DAMAGED
from hpc_assets.study.settings import Tiling

SLIDE_HEADERS = Table(
    "slide_headers",
    "How each slide that could be opened is stored and read.",
    (
        c.COHORT,
        c.SLIDE_ID,
        Column("reader", "VARCHAR", "`openslide` or `tifffile`."),
        Column("format", "VARCHAR", "OpenSlide's name for the vendor, or `ome-tiff`.", True),
        Column("width", "INTEGER", "In level-0 pixels."),
        Column("height", "INTEGER", "In level-0 pixels."),
        Column("n_levels", "INTEGER", "Levels of the pyramid.", True),
        Column("stated_mpp", "DOUBLE", "The file's own pixel width, right or wrong.", True),
        Column("objective_power", "DOUBLE", "The magnification that the file states.", True),
        Column("bounds_x", "INTEGER", "Left edge of the scanned area.", True),
        Column("bounds_y", "INTEGER", "Its top edge.", True),
        Column("icc_profile", "VARCHAR", "The name of the embedded colour profile.", True),
        Column("is_icc_applied", "BOOLEAN", "Its tiles are converted to sRGB by that profile."),
    ),
    key=("cohort", "slide_id"),
)


def header_row(header: Header, tiling: Tiling) -> tuple[object, ...]:
    """From `reader` on."""
    stated = (header.mpp_x, header.objective_power)
    return (
        *(header.reader or "openslide", header.format, header.width, header.height),
        len(header.downsamples) or None,
        *(value if value and math.isfinite(value) else None for value in stated),
        *(header.bounds[:2] if header.bounds else (None, None)),
        header.icc_profile,
        bool(tiling.icc) and header.icc_profile not in (None, DAMAGED),
    )
