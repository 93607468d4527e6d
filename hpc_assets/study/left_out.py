"""The analyses that a study gives no input for."""

from collections.abc import Iterator
from dataclasses import dataclass

from hpc_assets.study.model import Study


@dataclass(frozen=True)
class LeftOut:
    analysis: str
    needs: str
    """The key that study.yaml lacks."""
    models: tuple[str, ...] = ()
    """Assets that therefore fit nothing."""


def left_out(study: Study) -> Iterator[LeftOut]:
    def lacking(analysis: str, key: str, among: list[str]) -> Iterator[LeftOut]:
        if names := [name for name in among if getattr(study.cohorts[name], key) is None]:
            cohort = names[0] if len(names) == 1 else "<name>"
            yield LeftOut(f"{analysis} in {', '.join(names)}", f"cohorts.{cohort}.{key}")

    discovery, names = study.cohorts.get(study.discovery), list(study.cohorts)
    others = [name for name in names if name != study.discovery]
    if discovery and discovery.clinical is None:
        models = ("cox_model", "baseline_models", "arm_models")
        yield LeftOut("Survival models", f"cohorts.{study.discovery}.clinical", models)
    else:
        yield from lacking("Validation of the scores", "clinical", others)
        if discovery and not study.survival.separate_arms:
            yield LeftOut("Arm models and interactions", "survival.separate_arms", ("arm_models",))
    yield from lacking("Pictures of tiles", "slides", names)
    yield from lacking("Immune correlation", "immune", names)
    yield from lacking("GSEA", "expression", names)
    if study.gene_sets is None and any(cohort.expression for cohort in study.cohorts.values()):
        yield LeftOut("GSEA", "gene_sets")
    if discovery and discovery.features:
        of_pixels = ("artefact_clusters", "artefacts", "subtype_model", "subtype_forest")
        yield LeftOut("Artefacts and subtypes", f"cohorts.{study.discovery}.slides", of_pixels)
    elif discovery and not study.subtype_plans:
        classifiers = ("subtype_model", "subtype_forest")
        yield LeftOut("Subtypes", f"cohorts.{study.discovery}.subtypes", classifiers)
    subtyped = [name for name, plan in study.subtype_plans.items() if plan.has_region]
    without_region = [name for name in study.subtype_plans if name not in subtyped]
    yield from lacking("Subtypes", "annotations", without_region)
    yield from lacking("Accuracy of the subtypes", "subtypes", subtyped)
    yield from lacking("Subtypes against RNA scores", "rna_scores", subtyped)
    yield from lacking("Subtypes against traits", "traits", subtyped)
