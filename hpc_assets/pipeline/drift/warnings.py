"""Warnings about the newest batch. Earlier ones have been warned of, and keep their flags."""

import polars as pl

from hpc_assets.errors import Problem
from hpc_assets.lake.step import Work
from hpc_assets.pipeline.drift.tables import NO_CLEAN_TILES

_SLIDES, _BATCH = "new_slides_are_usual", "new_batch_is_usual"
CHECKS = {
    _SLIDES: "No slide of the newest batch is unlike the training slides.",
    _BATCH: "The newest batch, as a whole, is not shifted from the training slides.",
}

_CAUSES = {
    "stain": ("another colour", "staining"),
    "distance": ("tiles farther from the atlas", "focus, pixel size and tissue"),
    "vote_share": ("less certain HPCs", "focus, pixel size and tissue"),
    "composition": ("another mix of HPCs", "choice of block"),
    NO_CLEAN_TILES: ("only artefact tiles", "focus and ink"),
}


def warn_of_newest(work: Work, slides: pl.DataFrame, batches: pl.DataFrame) -> None:
    is_newest = pl.col("batch") == (newest := slides["batch"].max() or 0)
    unusual = slides.filter(is_newest, "is_unusual", ~pl.col("is_training"))
    for slide_id, drift in unusual.select("slide_id", "drift").rows():
        signs, to_check = _described(drift.split(", "))
        message = (
            f"Unlike the training slides, it has {signs}. Check the {to_check} before you rely "
            "on its scores, which are flagged."
        )
        work.report(_SLIDES, Problem(slide_id, message))
    if (shifted := batches.filter(is_newest, "is_shifted")).height:
        signs, to_check = _described(shifted["measure"].to_list())
        message = (
            f"Against the training slides, its {shifted['n_slides'][0]:,} slides have {signs}. "
            f"`hpc sql batches` gives the sizes. Ask whether the {to_check} changed; if that is "
            "to stay, validate the scores on such slides, or refit with some."
        )
        work.report(_BATCH, Problem(f"{work.cohort}, batch {newest!s}", message))


def _described(measures: list[str]) -> tuple[str, str]:
    signs, to_check = zip(*(_CAUSES[name] for name in _CAUSES if name in measures), strict=True)
    return " and ".join(signs), ", or the ".join(dict.fromkeys(to_check))
