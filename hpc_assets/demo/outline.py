"""An invented tumour outline, written as QuPath exports one."""

import json
from pathlib import Path

import numpy as np
from numpy.random import Generator

# In shares of the slide's side. The tissue's radius is about 0.46, so a crescent is left out.
_RADIUS = 0.4
_OFF_CENTRE = 0.06


def write_outline(path: Path, side: int, rng: Generator) -> None:
    """A lobed disc on a square slide of `side` pixels."""
    angles = np.linspace(0, 2 * np.pi, 48, endpoint=False)
    lobes = sum(0.03 * np.cos(n * angles + rng.uniform(0, 2 * np.pi)) for n in (2, 3, 5))
    centre = _OFF_CENTRE * np.exp(2j * np.pi * rng.random())
    rim = centre + _RADIUS * (1 + lobes) * np.exp(1j * angles)
    ring = ((0.5 + np.column_stack([rim.real, rim.imag])) * side).round(1).tolist()
    feature = {
        "type": "Feature",
        "geometry": {"type": "Polygon", "coordinates": [[*ring, ring[0]]]},
        "properties": {"objectType": "annotation", "classification": {"name": "Tumor"}},
    }
    path.parent.mkdir(exist_ok=True)
    collection = {"type": "FeatureCollection", "features": [feature]}
    path.write_text(json.dumps(collection), encoding="utf-8")
