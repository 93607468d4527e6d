"""Committing a study's inputs, and finding all that is wrong with them."""

from hpc_assets.inputs.reviews import read_artefact_reviews
from hpc_assets.lake.build import build
from hpc_assets.lake.catalog import publish
from hpc_assets.lake.commit import Address
from hpc_assets.lake.graph import Graph
from hpc_assets.lake.rehearsal import rehearse
from hpc_assets.lake.store import Lake
from hpc_assets.lake.withdrawals import read_register
from hpc_assets.pipeline.bundle.lacking import unmet_subtyping
from hpc_assets.pipeline.inputs.intake import OUTCOMES, PATIENTS, SLIDES
from hpc_assets.pipeline.inputs.omics import SUBTYPE_LABELS
from hpc_assets.pipeline.inputs.pins import DRIFT
from hpc_assets.pipeline.inputs.training_set import TRAINING_SET
from hpc_assets.pipeline.subtypes.outlines import OUTLINES
from hpc_assets.preflight.events import event_problems, try_folds
from hpc_assets.preflight.findings import Findings
from hpc_assets.preflight.oddities import odd_pixel_sizes, patients_in_two_cohorts
from hpc_assets.preflight.salvage import salvage
from hpc_assets.study.model import Study

_KEPT = (SLIDES, PATIENTS, OUTCOMES, SUBTYPE_LABELS, OUTLINES)


def survey(lake: Lake, graph: Graph) -> Findings:
    lake.refuse_during_withdrawal()
    study, found = graph.study, Findings()
    blocked = _commit_inputs(lake, graph, found)
    for name in study.cohorts:
        untried = {each.asset for each in blocked if each.cohort in (name, None)}
        salvage(lake, graph, name, untried, found)
    _try_settings(study, found)
    is_pinned = lake.head(Address(TRAINING_SET.name)) is not None
    if is_pinned and not (found.errors or study.bundle):
        with found.going_on():
            _compare_pins(lake, graph, found)
    publish(lake, graph)

    slides = found.rows(SLIDES)
    for name, cohort in study.cohorts.items():
        usable = slides.filter(cohort=name, status="pending")
        if cohort.slides:
            found.report("pixel_sizes_are_alike", odd_pixel_sizes(usable), name)
        if found.has(OUTCOMES, name) and usable["patient_id"].count():
            found.report("has_enough_events", event_problems(graph, name, found))
        found.report("bundle_can_subtype", unmet_subtyping(study, name))
    found.report("cohorts_are_independent", patients_in_two_cohorts(study, slides))
    statuses = slides.filter(cohort=study.discovery)["status"]
    if len(statuses) and "pending" not in statuses:
        found.errors.append(
            f"No slide of '{study.discovery}' can be used. Mend the problems above."
        )
    else:
        with found.going_on():
            try_folds(study, read_register(lake), found, is_pinned)
    return found


def _commit_inputs(lake: Lake, graph: Graph, found: Findings) -> set[Address]:
    """Returns the partitions that were not tried, since one that they read has failed."""
    unbuilt, blocked = set[Address](), set[Address]()
    steps = (step for step in graph.steps.values() if step.group == "inputs")
    for address in (address for step in steps for address in graph.addresses(step)):
        unbuilt.add(address)
        if any(source in unbuilt for _, source in graph.sources(address)):
            blocked.add(address)
            continue
        with found.going_on():
            found.commits.append(commit := build(lake, graph, address).commit)
            unbuilt.remove(address)
            for table in _KEPT:
                if stored := commit.tables.get(table.name):
                    found.add(table, str(address.cohort), lake.read(table, [stored]))
    return blocked


def _try_settings(study: Study, found: Findings) -> None:
    if study.artefact_reviews:
        with found.going_on():
            read_artefact_reviews(study.artefact_reviews)
    if study.schedule:
        from hpc_assets.defs.automation import schedules_of

        with found.going_on():
            schedules_of(study)


def _compare_pins(lake: Lake, graph: Graph, found: Findings) -> None:
    """Only a run pins a new arm or covariate, so what this check finds can still be mended."""
    found.commits.append(build(lake, graph, Address(TRAINING_SET.name)).commit)
    for step in graph.steps.values():
        pin = Address(step.name)
        if DRIFT in step.checks and step.name != TRAINING_SET.name and lake.head(pin):
            found.report(DRIFT, rehearse(graph, pin)[DRIFT])
