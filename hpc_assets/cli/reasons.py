"""A plan's causes in the user's words."""

import json
from collections.abc import Iterator
from functools import cache

from hpc_assets.lake.catalog import published
from hpc_assets.lake.causes import Cause, row_changes
from hpc_assets.lake.commit import Address
from hpc_assets.lake.graph import Graph
from hpc_assets.lake.plan import Plan, Verdict
from hpc_assets.lake.rehearsal import Stage
from hpc_assets.study.subtyping import CohortPlan

FOLLOWS = "What they read changes in this run"
TRAINING_DATA = {
    "training_set": "slides",
    "training_patients": "patients",
    "training_outcomes": "outcomes",
    "training_covariates": "covariates",
    "listed_folds": "published folds",
    "training_arms": "arm slides",
    "training_arm_outcomes": "arm outcomes",
    "training_subtypes": "subtype labels",
    "training_subtype_slides": "subtype slides",
    "training_outlines": "outlines",
    "training_domains": "cohorts to adapt to",
    "subtype_weights": "starting weights",
    "artefact_reviews": "artefact reviews",
}
_INPUTS = {
    "cohorts": "Cohorts in study.yaml",
    "slides": "Slides",
    "patients": "Patients in the manifest or clinical table",
    "outcomes": "Follow-up in the clinical table",
    "covariates": "Covariates in the clinical table",
    "omics_files": "Expression and immune files",
    "gene_sets": "Members of the gene sets",
    "subtype_labels": "Subtype labels",
    "traits": "Values in the traits table",
    "outlines": "Tumour outlines",
    "rna_scores": "RNA scores",
    "encoder_weights": "Files of encoder.weights",
    "reviews": "Answers in the reviews",
    "folds": "Patients in the folds",
} | {table: f"Pinned {name}" for table, name in TRAINING_DATA.items()}
_PLAIN = {
    "never": "Never computed",
    "version": "This version of hpc-assets has a new version of the step",
    "gone": "Files are gone from the lake",
    "notes": "Only their warnings change",
}


def reasons(stage: Stage, graph: Graph, plan: Plan) -> dict[Address, list[str]]:
    """For each partition that is not current. One that only waits on others has none."""
    by_name, served = {str(address): address for address in plan}, published(stage).commits

    @cache
    def changed_earlier(source: str) -> list[str]:
        """`hpc check`, or a run that was stopped, has committed an input already."""
        found: list[str] = []
        before, after = served.get(source), plan[by_name[source]].commit
        for table in graph.steps[by_name[source].asset].writes:
            if before and after and table.name in _INPUTS and stage.is_intact(before):
                stored = (commit.table(table.name) for commit in (before, after))
                if changes := row_changes(stage, table, *stored):
                    found += _words(by_name[source], Cause("rows", table.name, after=changes))
        return found or ["What they read has changed since they were computed"]

    def of(address: Address) -> list[str]:
        causes = plan[address].causes
        own = [words for cause in causes for words in _words(address, cause)]
        sources = [cause.subject for cause in causes if cause.kind in ("source", "rows")]
        if own or not sources:
            return own
        changed = [each for each in sources if each in by_name]
        if any(plan[by_name[each]].verdict != Verdict.current for each in changed) or not changed:
            return [FOLLOWS]
        return list(dict.fromkeys(words for each in changed for words in changed_earlier(each)))

    return {address: of(address) for address in plan if plan[address].verdict != Verdict.current}


def shown(value: object) -> str:
    """A setting's value, as study.yaml would take it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _words(address: Address, cause: Cause) -> Iterator[str]:
    if cause.kind in _PLAIN:
        yield _PLAIN[cause.kind]
    elif cause.kind == "error":
        yield cause.subject
    elif cause.kind == "retry":
        yield f"Slides to tile again, since they failed or their pixels are gone: {cause.after:,}"
    elif cause.kind == "setting":
        yield from _setting(cause.subject, cause.before, cause.after)
    elif cause.kind == "rows" and cause.subject in _INPUTS:
        cohort = f" of cohort {address.cohort}" if address.cohort else ""
        yield f"{_INPUTS[cause.subject]}{cohort}: {cause.after}"


def _setting(name: str, before: object, after: object) -> Iterator[str]:
    """Two settings are derived from study.yaml, and are no keys of it."""
    section, _, cohort = name.partition(".")
    if section == "named_inputs":
        yield "study.yaml names other inputs"
    elif section != "subtype_plans":
        yield f"{name} has changed from {shown(before)} to {shown(after)}"
    elif isinstance(before, list) and isinstance(after, list):
        for field, old, new in zip(CohortPlan._fields, before, after, strict=False):
            if old != new:
                yield from _setting(f"Subtyping of cohort {cohort}: {field}", old, new)
    else:
        yield f"Cohort {cohort} is {'now' if after else 'no longer'} subtyped"
