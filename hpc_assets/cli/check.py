"""`hpc check`."""

from collections.abc import Callable
from functools import partial

import polars as pl

from hpc_assets.cli.summary import print_header, print_problems
from hpc_assets.errors import StudyError
from hpc_assets.inputs.clinical import read_clinical
from hpc_assets.inputs.manifest import read_manifest
from hpc_assets.lake.build import build
from hpc_assets.lake.commit import Address
from hpc_assets.lake.graph import Graph
from hpc_assets.lake.store import Lake
from hpc_assets.pipeline.intake import COHORTS, OUTCOMES, PATIENTS, SLIDES
from hpc_assets.pipeline.overlap import overlap_problems, shared_patients
from hpc_assets.pipeline.steps import INPUT_STEPS
from hpc_assets.pipeline.training_set import TRAINING_SET
from hpc_assets.slides.files import find_slides
from hpc_assets.study.model import Cohort, Study


def check_inputs(lake: Lake, graph: Graph) -> None:
    study = graph.study
    errors: list[str] = []
    commits = [build(lake, graph, Address(COHORTS.name)).commit]
    for name, cohort in study.cohorts.items():
        if found := _unreadable(cohort):
            errors += found
        else:
            commits += (build(lake, graph, Address(s.name, name)).commit for s in INPUT_STEPS)

    if not errors and lake.head(pin := Address(TRAINING_SET.name)):
        try:
            commits.append(build(lake, graph, pin).commit)
        except StudyError as error:
            errors.append(str(error))

    slides, patients, outcomes = (
        lake.read(table, [c.tables[table.name] for c in commits if table.name in c.tables])
        for table in (SLIDES, PATIENTS, OUTCOMES)
    )
    print_header(study)
    usable = slides.filter(status="pending")
    overlaps = []
    for name in slides["cohort"].unique(maintain_order=True):
        print(
            _describe(study, name, *(t.filter(cohort=name) for t in (slides, patients, outcomes)))
        )
        if name != study.discovery:
            shared = shared_patients(
                slides.filter(cohort=name), usable.filter(cohort=study.discovery)
            )
            overlaps += overlap_problems(name, shared)
    print_problems(lake, commits, most=None, extra={"cohorts_are_independent": overlaps})

    if study.discovery in slides["cohort"] and study.discovery not in usable["cohort"]:
        errors.append(f"No slide of '{study.discovery}' can be used. Mend the problems above.")
    if errors:
        raise StudyError("\n\n".join(dict.fromkeys(errors)))
    print("\nThe study can run: `hpc run`.")


def _unreadable(cohort: Cohort) -> list[str]:
    """Tries each input alone, so that one bad file does not hide the next."""
    readers: list[Callable[[], object]] = [partial(find_slides, cohort.slides)]
    readers += [partial(read_manifest, cohort.manifest)] if cohort.manifest else []
    readers += [partial(read_clinical, cohort.clinical)] if cohort.clinical else []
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
