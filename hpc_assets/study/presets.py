"""What each preset changes in the default settings. `study.yaml` overrides both."""

from typing import Any

PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "paper": {},
    "small": {
        "tiling": {"tile_px": 64, "mpp": 2.0},
        # Two small crops share their texture but not their layout, so a short training learns
        # tissue types and not how to recognise single tiles.
        "encoder": {
            "network": "small",
            "dimensions": 128,
            "tiles": 30_000,
            "batch_size": 128,
            "max_steps": 3000,
            "learning_rate": 3e-3,
            "schedule": "cosine",
            "beta1": 0.9,
            "off_diagonal_weight": 0.01,
            "crop_area": (0.2, 0.3),
            "view_size": 0.5,
            "jitter": (0.1, 0.1, 0.1, 0.01),
            "grey_probability": 0,
            "focus_jitter": 1,
        },
        "atlas": {"tiles": 8000, "neighbours": 30},
        "subtyping": {
            "tile_px": 64,
            "mpp": 4.0,
            "network": "small",
            "steps": 1000,
            # At 1, the adversary costs so small a network more than it gives.
            "reversal_weight": 0.3,
        },
    },
}

# Pretrained models learnt from 224 px tiles in their scanned colours, at a pixel size of their own.
PRETRAINED: dict[str, dict[str, Any]] = {"tiling": {"stain": "none"}, "encoder": {}}
