"""Whether a cohort has the follow-up for its folds, its model or its evaluation."""

import math
from collections.abc import Iterator

import polars as pl

from hpc_assets.errors import NotEstimableError, Problem, StudyError
from hpc_assets.inputs.folds import read_folds, unlisted_patients
from hpc_assets.lake.graph import Graph
from hpc_assets.lake.withdrawals import Register
from hpc_assets.pipeline.inputs.folds import FILE_CHECK
from hpc_assets.pipeline.inputs.intake import OUTCOMES, PATIENTS, SLIDES
from hpc_assets.preflight.findings import Findings
from hpc_assets.study.model import Study
from hpc_assets.survival.dealing import deal_folds, require_whole_sites
from hpc_assets.survival.inference import FEW_EVENTS, LEAST_EVENTS


def with_slides(study: Study, name: str, found: Findings) -> pl.DataFrame:
    """The patients with a usable slide. Their `event` is null without follow-up."""
    usable = found.rows(SLIDES, name).filter(status="pending")
    outcomes = found.rows(OUTCOMES, name).filter(endpoint=study.survival.endpoint).drop("cohort")
    patients = found.rows(PATIENTS, name).join(usable, on="patient_id", how="semi")
    return patients.join(outcomes, on="patient_id", how="left")


def event_problems(graph: Graph, name: str, found: Findings) -> Iterator[Problem]:
    study, endpoint = graph.study, graph.study.survival.endpoint
    if study.cohorts[name].clinical is None:
        return
    patients, others = with_slides(study, name, found), found.rows(OUTCOMES, name)["endpoint"]
    if len(others) and endpoint not in others:
        message = (
            f"It has no '{endpoint}' outcomes, only {', '.join(sorted(others.unique()))}. Set "
            "survival.endpoint, or map the table's columns."
        )
        yield Problem(name, message)
    elif name != study.discovery:
        yield from _of_evaluation(study, name, patients)
    elif not graph.held and (shortfall := _shortfall(int(patients["event"].sum()), study)):
        yield Problem(name, shortfall)


def _shortfall(events: int, study: Study) -> str | None:
    folds, has = study.folds.count, f"Its patients with a usable slide have {events} events"
    if events < LEAST_EVENTS:
        return f"{has}, and a model needs {LEAST_EVENTS}, so there is no risk score. Add follow-up."
    if events < folds:
        return (
            f"{has}, so some of the {folds} folds have none. Lower folds.count, or add follow-up."
        )
    if (left := events - math.ceil(events / folds)) < LEAST_EVENTS:
        return (
            f"{has}, which leaves {left} when a fold is held out, and a model needs "
            f"{LEAST_EVENTS}. The nested estimate will fail. Add follow-up."
        )
    return f"{has}, so its scores will be unstable. Add follow-up." if events < FEW_EVENTS else None


def _of_evaluation(study: Study, name: str, patients: pl.DataFrame) -> Iterator[Problem]:
    who, arms = "Its patients with a usable slide", study.survival.validation_arms
    if arms and patients["arm"].count():
        who += " in survival.validation_arms"
        patients = patients.filter(
            pl.col("arm").str.to_lowercase().is_in([a.lower() for a in arms])
        )
    if (events := patients["event"].sum()) < LEAST_EVENTS:
        message = (
            f"{who} have {events} events, and an evaluation needs {LEAST_EVENTS}, so they are only "
            "scored. Check the clinical table."
        )
        yield Problem(name, message)


def try_folds(study: Study, register: Register, found: Findings, is_pinned: bool) -> None:
    """A run would find these faults only after it has pinned the patients."""
    name, source, listed = study.discovery, study.folds.file, {}
    if not found.has(OUTCOMES, name) or (patients := with_slides(study, name, found)).is_empty():
        return
    if source:
        ids = patients["patient_id"].to_list()
        given = read_folds(source, study.folds.count, ids)
        listed = dict(given.rows["patient_id", "fold"].rows())
        problems = {FILE_CHECK: [*given.problems, *unlisted_patients(source, ids, listed)]}
        found.report(FILE_CHECK, register.scrubbed(name, problems)[FILE_CHECK])
    if study.folds.by == "site" and not is_pinned:
        try:
            require_whole_sites(patients, listed)
            deal_folds(patients, study.folds, study.seed, listed)
        except NotEstimableError as error:
            raise StudyError(f"Cohort '{name}': {error}") from error
