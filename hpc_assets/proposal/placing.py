"""Giving each table and outline folder to the cohorts whose ids it has."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path

import polars as pl

from hpc_assets.errors import StudyError
from hpc_assets.inputs.ids import Ids, PatientIds
from hpc_assets.inputs.matching import match_slides
from hpc_assets.inputs.outlines.folder import match_outline_files, read_outline_file
from hpc_assets.inputs.outlines.reading import read_markup
from hpc_assets.inputs.outlines.shapes import BadOutlineError
from hpc_assets.inputs.rna_scores import read_rna_scores
from hpc_assets.inputs.slide_names import slide_id_in
from hpc_assets.proposal.cohorts import Candidate
from hpc_assets.proposal.scan import ByFolder, Scan
from hpc_assets.proposal.tables import Sighting
from hpc_assets.study.tables import TableSource

_LEAST_SHARE = 0.1
_MOST_RIVAL_FOLDERS = 4

_Matches = dict[Path, tuple[set[str], int]]
"""By file: the cohort's ids that it has, and its number of ids."""


def place(scan: Scan, cohorts: list[Candidate], tables: list[Sighting]) -> None:
    by_path, genes = {t.path: t for t in tables}, set[str]().union(*(t.genes for t in tables))

    def give(key: str, matches: Callable[[Candidate], _Matches]) -> None:
        _give(scan, key, cohorts, [matches(cohort) for cohort in cohorts])

    manifests = {t.path: t.manifest["slide_id"] for t in tables if t.manifest is not None}
    give("manifest", lambda c: {p: slides_in(ids, c) for p, ids in manifests.items()})
    for cohort in cohorts:
        path = cohort.files.get("manifest")
        cohort.patients = _patients(cohort, by_path[path].manifest if path else None)

    outcomes = {t.path: t.clinical.outcomes["patient_id"] for t in tables if t.clinical}
    give("clinical", lambda c: {p: patients_in(ids, c) for p, ids in outcomes.items()})
    labels = {t.path: t.labels["patient_id"] for t in tables if t.labels is not None}
    give("subtypes", lambda c: {p: patients_in(ids, c) for p, ids in labels.items()})
    for cohort in cohorts:
        cohort.clinical = by_path[path].clinical if (path := cohort.files.get("clinical")) else None

    labelled = (by_path[c.files["subtypes"]].labels for c in cohorts if "subtypes" in c.files)
    classes = [sorted(set(each["subtype"].drop_nulls())) for each in labelled if each is not None]
    matrices = [
        t for t in tables if t.is_numeric and t.path not in {*manifests, *outcomes, *labels}
    ]
    kinds = {cohort.name: _matrices(cohort, matrices, genes, classes) for cohort in cohorts}
    for key in ("expression", "immune", "rna_scores"):
        _give(scan, key, cohorts, [kinds[cohort.name][key] for cohort in cohorts])
    give("annotations", lambda c: {} if c.features else _outlines(scan.outlines, c))


def patients_in(names: Iterable[str], cohort: Candidate) -> tuple[set[str], int]:
    known, distinct = PatientIds(cohort.patients), set(names)
    return set(filter(None, map(known.find, distinct))), len(distinct)


def slides_in(names: Collection[str], cohort: Candidate) -> tuple[set[str], int]:
    known = Ids(cohort.slide_ids)
    found = (known.find(name) or known.find(slide_id_in(name)) for name in names)
    return set(filter(None, found)), len(names)


def _patients(cohort: Candidate, manifest: pl.DataFrame | None) -> set[str]:
    slides = match_slides(sorted(cohort.slide_ids), manifest, None, frozen_sections=True).slides
    return set(slides["patient_id"].drop_nulls())


def _matrices(
    cohort: Candidate, tables: list[Sighting], genes: set[str], classes: list[list[str]]
) -> dict[str, _Matches]:
    kinds: dict[str, _Matches] = defaultdict(dict)
    for table in tables:
        ids = table.matrix_ids(cohort.patients)
        if not (match := patients_in(ids, cohort))[0]:
            continue
        if table.is_expression(ids, genes):
            kinds["expression"][table.path] = match
        elif any(_has_scores(table, cohort, each) for each in classes):
            kinds["rna_scores"][table.path] = match
        # Survival times among the immune features would correlate with every prognostic HPC.
        elif ids is table.header or not table.has_outcome_titles:
            kinds["immune"][table.path] = match
    return kinds


def _has_scores(table: Sighting, cohort: Candidate, classes: list[str]) -> bool:
    with suppress(StudyError):
        source = TableSource(path=table.path)
        return not table.is_long and bool(
            read_rna_scores(source, cohort.patients, classes).features
        )
    return False


def _outlines(folders: ByFolder, cohort: Candidate) -> _Matches:
    """Where they are spread over many folders, the one above them all."""
    names = Ids({*cohort.slide_ids, *(each.partition(".")[0] for each in cohort.slide_ids)})
    named = [
        folder
        for folder, paths in folders.items()
        if any(names.find(slide_id_in(path.stem)) for path in paths)
    ]
    matches = {}
    for top in named if len(named) <= _MOST_RIVAL_FOLDERS else [Path(os.path.commonpath(named))]:
        files = match_outline_files(top, cohort.slide_ids)
        if any(_has_shapes(found[0]) for found in list(files.by_slide.values())[:3]):
            matches[top] = set(files.by_slide), len(files.by_slide) + len(files.strays)
    return matches


def _has_shapes(path: Path) -> bool:
    with suppress(BadOutlineError):
        return bool(read_markup(read_outline_file(path)).shapes)
    return False


def _give(scan: Scan, key: str, cohorts: list[Candidate], matches: list[_Matches]) -> None:
    for cohort, own in zip(cohorts, matches, strict=True):
        kind = "slides" if key in ("manifest", "annotations") else "patients"
        total, fitting = len(cohort.slide_ids if kind == "slides" else cohort.patients), {}
        for path, (ids, size) in own.items():
            # Cohorts that each number their patients from 1 are told apart by where a file lies.
            is_anothers = any(
                _nearness(path, other) > _nearness(path, cohort) and ids & theirs[path][0]
                for other, theirs in zip(cohorts, matches, strict=True)
                if path in theirs
            )
            if len(ids) >= max(1, _LEAST_SHARE * min(total, size)) and not is_anothers:
                fitting[path] = len(ids)
        if not fitting:
            continue
        most = max(fitting.values())
        best = max(fitting, key=lambda p: (2 * fitting[p] > most, _nearness(p, cohort), fitting[p]))
        cohort.files[key] = best
        cohort.remarks[key] = f"has {fitting[best]:,} of the {total:,} {kind}"
        for path in fitting.keys() - {best}:
            scan.skipped[path] = (
                f"It could be `{key}` of '{cohort.name}', with {fitting[path]:,} of its {kind}, "
                f"in place of {best.name}."
            )


def _nearness(path: Path, cohort: Candidate) -> tuple[int, bool]:
    shared = Path(os.path.commonpath([path, cohort.folder]))
    return len(shared.parts), cohort.name.casefold() in path.name.casefold()
