"""A small synthetic study of Leica scans, whose scanned area does not start at the origin."""

import numpy as np
import tifffile

from tests.study_folder import StudyFolder

ORIGIN = (300, 200)
"""Of the scan in OpenSlide's level 0. Neither is a whole number of tiles."""
TILE = 64
"""A tile's side in level-0 pixels, which are 1 um wide."""
COLOURS = {
    "p": (235, 130, 180),
    "v": (110, 50, 150),
    "r": (190, 50, 70),
    "i": (20, 150, 70),
    ".": (245, 245, 245),
}
"""Pink, violet and red tissue, ink and glass."""
LAYOUT = (
    "pppvvvv.",
    "p.pvrrv.",
    "pppvvvvr",
    ".prrrpii",
    "vrrrrpri",
)
"""A letter for each tile. It has holes, tiles that meet at a corner, and no symmetry."""
SLIDES = tuple(f"scan{number}" for number in range(4))

_XML = """<?xml version="1.0"?>
<scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
<collection sizeX="1000000" sizeY="700000"><barcode>eA==</barcode><image>
<creationDate>2020-01-01T00:00:00Z</creationDate><device model="synthetic" version="1"/>
<pixels sizeX="{w}" sizeY="{h}"><dimension sizeX="{w}" sizeY="{h}" r="0" ifd="0"/></pixels>
<view sizeX="{w}000" sizeY="{h}000" offsetX="{x}000" offsetY="{y}000"/>
<scanSettings><objectiveSettings><objective>10</objective></objectiveSettings>
<illuminationSettings><numericalAperture>0.4</numericalAperture>
<illuminationSource>brightfield</illuminationSource></illuminationSettings></scanSettings>
</image></collection></scn>"""


def bounded_study(folder):
    """Cohort `scans`, run as far as its reported HPCs and their galleries. Ink is an artefact."""
    (folder / "slides").mkdir(parents=True)
    for seed, name in enumerate(SLIDES):
        _write_scan(folder / f"slides/{name}.scn", np.random.default_rng(seed))
    study = StudyFolder(folder, has_report=False, has_subtypes=False)
    study.change(
        synthetic=True,
        preset="small",
        discovery="scans",
        cohorts={"scans": {"slides": "slides"}},
        tiling={"tile_px": 32, "stain": "none"},
        encoder={"max_steps": 2, "batch_size": 16, "dimensions": 8},
        folds={"count": 2},
        artefacts={"resolution": 1},
        atlas={"neighbours": 5, "resolutions": [0.2]},
        survival={"min_tiles": 1},
        compute={"workers": 1, "device": "cpu"},
    )
    study.keep_only("hpc_gallery")
    study.run()
    return study


def _write_scan(path, random):
    plain = np.array([[COLOURS[letter] for letter in row] for row in LAYOUT])
    plain = plain.repeat(TILE, axis=0).repeat(TILE, axis=1)
    height, width, _ = plain.shape
    grain = random.integers(-10, 11, (height // 2, width // 2, 1)).repeat(2, 0).repeat(2, 1)
    tifffile.imwrite(
        path,
        (plain + grain).astype(np.uint8),
        tile=(128, 128),
        description=_XML.format(w=width, h=height, x=ORIGIN[0], y=ORIGIN[1]),
        metadata=None,
        resolution=(10_000, 10_000),
        resolutionunit="centimeter",
    )
