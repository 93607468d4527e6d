"""Checking that a cohort's feature files are like each other, and like the rest of the study."""

from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from hpc_assets.errors import Problem
from hpc_assets.folders import printable
from hpc_assets.inputs.feature_files import FeatureHeader, scale_of
from hpc_assets.inputs.feature_kind import FeatureKind, refuse_unlike, usual_kind
from hpc_assets.lake.step import Work
from hpc_assets.pipeline.inputs.roster import list_slides
from hpc_assets.pipeline.inputs.slide_files import read_slide_files


def check_feature_cohort(work: Work, slides: pl.DataFrame) -> Iterator[Problem]:
    """Refuses a mixed folder, and features that the study's other cohorts would not have."""
    study, source = work.study, work.study.cohorts[work.cohort].features
    if source is None or not (found := _usable(work, slides)):
        return
    # A stated name must not hide that the files themselves name several encoders.
    own = {
        path: replace(kind, encoder=header.encoder or kind.encoder)
        for path, (header, kind) in found.items()
    }
    refuse_unlike(own, *usual_kind(own))
    kinds = {path: kind for path, (_, kind) in found.items()}
    if study.encoder.is_pretrained:
        tile_um, width = study.tiling.tile_px * study.tiling.mpp, usual_kind(kinds)[1].width
        wanted = FeatureKind(study.encoder.network, width, tile_um)
        refuse_unlike(kinds, "the study, by encoder.network and tiling,", wanted)
    elif work.cohort != study.discovery and not study.bundle:
        discovery = work.at(cohort=study.discovery)
        if theirs := kinds_of(discovery, list_slides(discovery, None).slides):
            refuse_unlike(kinds, *usual_kind(theirs))
    unknown = (header for header, _ in found.values() if header.tool == "STAMP")
    stand_ins = {header.mpp for header in unknown} & set(slides["mpp"]) - {source.mpp}
    if count := slides.filter(pl.col("mpp").is_in(list(stand_ins)), status="pending").height:
        yield Problem(
            work.cohort,
            f"STAMP's files give micrometres, and {count:,} slides have no level-0 pixel size. "
            "Their tiles' x, y and size are in pixels of `slides.mpp`, which changes no result. "
            "For level-0 pixels, give `mpp` in the manifest, or features.mpp.",
        )


def kinds_of(work: Work, slides: pl.DataFrame) -> dict[str, FeatureKind]:
    """By path, for the usable ones among these rows of `slides`."""
    return {path: kind for path, (_, kind) in _usable(work, slides).items()}


def _usable(work: Work, slides: pl.DataFrame) -> dict[str, tuple[FeatureHeader, FeatureKind]]:
    cohort = work.study.cohorts[work.cohort]
    assert cohort.features
    mpps = dict(slides.filter(status="pending")["sha256", "mpp"].rows())
    return {
        printable(path): (header, scale_of(header, cohort.features, mpps[file.sha256]).kind)
        for path, file in read_slide_files(work).items()
        if (header := file.features) and header.n_tiles and file.sha256 in mpps
    }
