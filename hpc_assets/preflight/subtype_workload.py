"""The work that a run has yet to do for the subtypes."""

from dataclasses import dataclass, field

from hpc_assets.lake.commit import Address
from hpc_assets.lake.graph import Graph
from hpc_assets.lake.step import settings_of
from hpc_assets.lake.store import Lake
from hpc_assets.pipeline.inputs.omics import SUBTYPE_LABELS
from hpc_assets.pipeline.subtypes.cutting import CUT_SETTINGS, stored_tiling
from hpc_assets.pipeline.subtypes.outlines import OUTLINES
from hpc_assets.pipeline.subtypes.tables import SUBTYPE_TILES, SUBTYPE_TILING
from hpc_assets.pipeline.subtypes.training_set import SUBTYPE_VARIANTS
from hpc_assets.preflight.findings import Findings
from hpc_assets.preflight.fits import Fits
from hpc_assets.preflight.workload import Cohorts, Cutting
from hpc_assets.study.model import Study
from hpc_assets.study.subtyping import Variant
from hpc_assets.subtypes.patients import learnable_classes


@dataclass
class SubtypeWorkload:
    cutting: Cutting = field(default_factory=Cutting)
    models: int = 0
    trained: float = 0
    """Tiles in all training batches."""
    scored: float = 0
    """Tiles, once for each model."""


def subtype_workload(
    lake: Lake, graph: Graph, fits: Fits, cohorts: Cohorts, found: Findings
) -> SubtypeWorkload:
    study, settings, load = graph.study, graph.study.subtyping, SubtypeWorkload()
    plans = _variants_by_cohort(lake, graph, found)
    if plans and not fits.has("subtype_model"):
        for variant in {variant for variants in plans.values() for variant in variants}:
            batch = settings.batch_size + variant.is_adversarial * (settings.batch_size // 2)
            load.models += study.folds.count
            load.trained += study.folds.count * settings.steps * batch
    for name, variants in plans.items():
        outlined = dict(found.rows(OUTLINES, name)["slide_id", "area_mm2"].drop_nulls().rows())
        in_outlines = study.subtype_plans[name].region == "outlines"
        cut = _already_cut(lake, study, name)
        called = fits.applied_to(Address(SUBTYPE_TILES.name, name), "subtype_model")
        members = 1 if name == study.discovery else study.folds.count
        for slide in cohorts.get(name, ()):
            tissue = slide.tiles * (study.tiling.tile_px * study.tiling.mpp) ** 2
            area = min(tissue, outlined.get(slide.slide_id, 0) * 1e6) if in_outlines else tissue
            for scale in {variant.mpp for variant in variants}:
                tiles = cut.get((slide.slide_id, scale)) if slide.is_packed else None
                is_called = tiles is not None and slide.slide_id in called
                if tiles is None:
                    stored = stored_tiling(study, scale)
                    tiles = area / (settings.tile_px * scale * (1 - settings.overlap)) ** 2
                    load.cutting.add(tiles, stored.tile_px, slide.pixels_read(area, stored.mpp))
                if not is_called:
                    load.scored += tiles * members * sum(each.mpp == scale for each in variants)
    return load


def _variants_by_cohort(lake: Lake, graph: Graph, found: Findings) -> dict[str, list[Variant]]:
    study = graph.study
    plans = {name: list(p.variants) for name, p in study.subtype_plans.items() if p.has_region}
    if graph.held:
        commits = (c for c in graph.held.commits.values() if SUBTYPE_VARIANTS.name in c.tables)
        held = lake.read(SUBTYPE_VARIANTS, [c.tables[SUBTYPE_VARIANTS.name] for c in commits])
        return {
            name: [variant for variant in variants if variant.name in held["variant"]]
            for name, variants in plans.items()
            if variants[0].name in held["variant"]
        }
    labels = found.rows(SUBTYPE_LABELS, study.discovery)
    is_known = found.has(SUBTYPE_LABELS, study.discovery)
    is_learnt = not is_known or learnable_classes(labels, study.subtyping.min_patients)[0]
    return plans if is_learnt and study.discovery in plans else {}


def _already_cut(lake: Lake, study: Study, name: str) -> dict[tuple[str, float], float]:
    """Tiles by slide and scale. Another cohort's plan does not change them."""
    head = lake.head(Address(SUBTYPE_TILING.name, name))
    if head is None or not lake.is_intact(head):
        return {}
    then, now = (
        each | {"subtype_plans": each.get("subtype_plans", {}).get(name, [])[:2]}
        for each in (head.settings, settings_of(study, CUT_SETTINGS))
    )
    tiling = lake.read(SUBTYPE_TILING, [head.tables[SUBTYPE_TILING.name]] if then == now else [])
    rows = tiling.drop_nulls("pack")["slide_id", "tile_mpp", "n_tiles"].rows()
    return {(slide_id, scale): tiles or 0 for slide_id, scale, tiles in rows}
