"""`hpc check`."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np
import polars as pl

from hpc_assets.cli.check_subtypes import SubtypeInputs
from hpc_assets.cli.summary import print_header, print_problems
from hpc_assets.cluster.connection import one_cluster
from hpc_assets.errors import Problem, StudyError
from hpc_assets.inputs.expression import read_expression_table
from hpc_assets.inputs.features import read_features
from hpc_assets.inputs.grid import read_grid
from hpc_assets.inputs.limits import MAX_BYTES, MAX_MATRIX_BYTES
from hpc_assets.inputs.manifest import read_manifest
from hpc_assets.inputs.outlines.folder import find_outline_files
from hpc_assets.inputs.reviews import read_artefact_reviews
from hpc_assets.inputs.rna_scores import read_rna_scores
from hpc_assets.inputs.rows import file_sha256
from hpc_assets.inputs.subtypes import read_subtypes
from hpc_assets.inputs.traits import read_traits
from hpc_assets.lake.build import StaleInputError, build
from hpc_assets.lake.catalog import publish
from hpc_assets.lake.commit import Address, Commit
from hpc_assets.lake.graph import Graph
from hpc_assets.lake.rehearsal import rehearse
from hpc_assets.lake.store import Lake
from hpc_assets.pipeline.bundle.lacking import unmet_subtyping
from hpc_assets.pipeline.inputs.cohort_files import (
    cohort_files,
    slide_patients,
)
from hpc_assets.pipeline.inputs.intake import OUTCOMES, PATIENTS, SLIDES
from hpc_assets.pipeline.inputs.omics import SUBTYPE_LABELS
from hpc_assets.pipeline.inputs.overlap import overlap_problems, shared_patients
from hpc_assets.pipeline.inputs.pins import DRIFT
from hpc_assets.pipeline.inputs.roster import cohort_clinical
from hpc_assets.pipeline.inputs.training_set import TRAINING_SET
from hpc_assets.pipeline.subtypes.outlines import OUTLINES
from hpc_assets.study.model import Cohort, Study
from hpc_assets.study.subtyping import Subtyping


@one_cluster()
def check_inputs(lake: Lake, graph: Graph) -> None:
    study = graph.study
    commits, errors = _build_inputs(lake, graph)
    drift: list[Problem] = []
    if not (errors or study.bundle) and lake.head(pin := Address(TRAINING_SET.name)):
        try:
            commits.append(build(lake, graph, pin).commit)
            drift = _drift_of_other_pins(lake, graph)
        except StudyError as error:
            errors.append(str(error))
    publish(lake, graph)

    slides, patients, outcomes, labels, outlines = (
        lake.read(table, [c.tables[table.name] for c in commits if table.name in c.tables])
        for table in (SLIDES, PATIENTS, OUTCOMES, SUBTYPE_LABELS, OUTLINES)
    )
    print_header(study)
    usable = slides.filter(status="pending")
    subtypes = SubtypeInputs(study, usable, labels, outlines)
    overlaps = []
    for name in slides["cohort"].unique(maintain_order=True):
        own = (table.filter(cohort=name) for table in (slides, patients, outcomes))
        print(_describe(study, name, *own), *subtypes.describe(name), sep="\n")
        if name != study.discovery:
            shared = shared_patients(
                slides.filter(cohort=name), usable.filter(cohort=study.discovery)
            )
            overlaps += overlap_problems(name, shared)
    extra = {
        "cohorts_are_independent": overlaps,
        "subtypes_can_be_learnt": list(subtypes.problems()),
        "bundle_can_subtype": [p for name in study.cohorts for p in unmet_subtyping(study, name)],
        DRIFT: drift,
    }
    print_problems(lake, commits, most=None, extra=extra)

    if study.discovery in slides["cohort"] and study.discovery not in usable["cohort"]:
        errors.append(f"No slide of '{study.discovery}' can be used. Mend the problems above.")
    if errors:
        raise StudyError("\n\n".join(dict.fromkeys(errors)))
    print("\nThe study can run: `hpc run`.")


def _drift_of_other_pins(lake: Lake, graph: Graph) -> list[Problem]:
    """Only a run pins a new arm or covariate, so what this check finds can still be mended."""
    names = (step.name for step in graph.steps.values() if DRIFT in step.checks)
    pins = [Address(name) for name in names if name != TRAINING_SET.name]
    return [found for pin in pins if lake.head(pin) for found in rehearse(graph, pin)[DRIFT]]


def _build_inputs(lake: Lake, graph: Graph) -> tuple[list[Commit], list[str]]:
    """Goes on after an error, so that one bad file does not hide the next."""
    study = graph.study
    by_cohort = {name: _unreadable(study, name) for name in study.cohorts}
    errors = [error for found in by_cohort.values() for error in found]
    if study.artefact_reviews:
        errors += _errors(partial(read_artefact_reviews, study.artefact_reviews))
    if study.schedule:
        from hpc_assets.defs.automation import schedules_of

        errors += _errors(partial(schedules_of, study))
    if study.subtype_plans and study.subtyping.network != "small":
        errors += _errors(partial(_build_network, study.subtyping))
    commits = []
    steps = (step for step in graph.steps.values() if step.group == "inputs")
    for address in (address for step in steps for address in graph.addresses(step)):
        if address.cohort and by_cohort[address.cohort]:
            continue
        try:
            commits.append(build(lake, graph, address).commit)
        except StaleInputError:
            continue  # The error of the step above it is listed.
        except StudyError as error:
            errors.append(str(error))
    return commits, errors


def _build_network(settings: Subtyping) -> None:
    """It downloads no weights."""
    from hpc_assets.subtypes.networks import build_classifier

    build_classifier(
        settings.network, 2, settings.weights if settings.start == "local" else "random"
    )


def _unreadable(study: Study, name: str) -> list[str]:
    """The cohort's errors, if any would keep its steps from reaching every file."""
    cohort, plan = study.cohorts[name], study.subtype_plans.get(name)
    readers: list[Callable[[], object]] = [partial(cohort_files, cohort)]
    readers += [partial(read_manifest, cohort.manifest)] if cohort.manifest else []
    readers += [partial(cohort_clinical, study, cohort)]
    large = [source for source in (cohort.expression, cohort.immune) if source]
    readers += [partial(file_sha256, source.path, MAX_MATRIX_BYTES) for source in large]
    if not (errors := _errors(*readers)):
        return []
    if cohort.annotations and plan and plan.region == "outlines":
        errors += _errors(partial(find_outline_files, cohort.annotations))
    return errors + _errors(*_omics_readers(study, cohort))


def _omics_readers(study: Study, cohort: Cohort) -> Iterator[Callable[[], object]]:
    """Without the slides' patients, only the files' form can be checked."""
    patients = None if _errors(partial(slide_patients, cohort)) else slide_patients(cohort)
    if cohort.subtypes:
        yield partial(read_subtypes, cohort.subtypes, patients)
    if not patients:
        tables = (source.path for source in (cohort.traits, cohort.rna_scores) if source)
        yield from (partial(file_sha256, path, MAX_BYTES) for path in tables)
        yield from (
            partial(read_grid, s, np.float32) for s in (cohort.expression, cohort.immune) if s
        )
        return
    if cohort.expression:
        yield partial(read_expression_table, cohort.expression, patients)
    if cohort.immune:
        yield partial(read_features, cohort.immune, patients)
    if cohort.traits:
        yield partial(read_traits, cohort.traits, patients)
    if cohort.rna_scores and len(classes := _discovery_classes(study)) > 1:
        yield partial(read_rna_scores, cohort.rna_scores, patients, classes)


def _discovery_classes(study: Study) -> list[str]:
    """Empty if the labels cannot be read, which is an error of its own."""
    if study.bundle:
        return sorted(study.bundle.classes)
    discovery = study.cohorts[study.discovery]
    with suppress(StudyError):
        if discovery.subtypes:
            labels = read_subtypes(discovery.subtypes, slide_patients(discovery)).labels
            return sorted(labels["subtype"].drop_nulls().unique())
    return []


def _errors(*readers: Callable[[], object]) -> list[str]:
    errors = []
    for read in readers:
        try:
            read()
        except StudyError as error:
            errors.append(str(error))
    return errors


def _describe(
    study: Study, name: str, slides: pl.DataFrame, patients: pl.DataFrame, outcomes: pl.DataFrame
) -> str:
    usable = slides.filter(status="pending")
    endpoint = study.survival.endpoint
    followed = outcomes.filter(endpoint=endpoint).join(usable, on="patient_id", how="semi")
    return (
        f"{name}: {usable.height:,} of {slides.height:,} slides are usable, from "
        f"{usable['patient_id'].n_unique():,} of {patients.height:,} patients; "
        f"{followed.height:,} of those have '{endpoint}' follow-up, with "
        f"{followed['event'].sum():,} events."
    )
