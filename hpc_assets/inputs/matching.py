"""Joining slide files to manifest rows and to patients, always by id."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from hpc_assets.errors import Problem
from hpc_assets.inputs import manifest as manifests
from hpc_assets.inputs.barcodes import Barcode, parse_barcode
from hpc_assets.inputs.ids import Ids, PatientIds
from hpc_assets.inputs.near import NearIds
from hpc_assets.inputs.slide_names import slide_id_in
from hpc_assets.inputs.spelling import listed, one_spelling

SCHEMA = pl.Schema([*manifests.SCHEMA.items(), ("exclusion", pl.String)])
_NO_SLIDE = "This patient is in the clinical table but has no slide. Add one, or correct the id."
_MOST_LISTED_SINGLY = 20
_IDS_IN_A_MESSAGE = 100


@dataclass(frozen=True)
class Matching:
    slides: pl.DataFrame
    """slide_id, patient_id, site, mpp, exclusion; one row for each slide, in the given order."""
    problems: list[Problem]


class _Slide(NamedTuple):
    slide_id: str
    patient_id: str | None = None
    site: str | None = None
    mpp: float | None = None
    exclusion: str | None = None


def match_slides(
    slide_ids: Sequence[str],
    manifest: pl.DataFrame | None,
    patients: pl.DataFrame | None,
    frozen_sections: bool,
) -> Matching:
    problems: list[Problem] = []
    if manifest is None:
        slides = [_Slide(name, _patient_in(name) or name) for name in slide_ids]
    else:
        slides, problems = _through_manifest(slide_ids, manifest, frozen_sections)
    sites = {} if patients is None else dict(patients.select("patient_id", "site").iter_rows())
    slides, spelling_problems = _respell_patients(slides, sites)
    slides = [_completed(slide, sites, frozen_sections) for slide in slides]
    problems += spelling_problems
    if patients is not None:
        problems += _unmatched_patients(slides, sites.keys())
    frame = pl.DataFrame([tuple(slide) for slide in slides], SCHEMA, orient="row")
    site = pl.Series("site", one_spelling(frame["site"]), pl.String)
    return Matching(frame.with_columns(site), problems)


def with_slideless_grouped(problems: list[Problem]) -> list[Problem]:
    """Many patients without a slide share a few messages. One with a near id keeps their own."""
    names = [problem.subject for problem in problems if problem.message == _NO_SLIDE]
    if len(names) <= _MOST_LISTED_SINGLY:
        return problems
    groups = (names[i : i + _IDS_IN_A_MESSAGE] for i in range(0, len(names), _IDS_IN_A_MESSAGE))
    return [problem for problem in problems if problem.message != _NO_SLIDE] + [
        Problem(
            f"{len(group)} of {len(names):,} patients",
            "These are in the clinical table but have no slide. Add slides, or correct the ids: "
            f"{', '.join(group)}.",
        )
        for group in groups
    ]


def _patient_in(slide_id: str) -> str | None:
    barcode = parse_barcode(slide_id)
    return barcode.patient_id if barcode else None


def _through_manifest(
    slide_ids: Sequence[str], manifest: pl.DataFrame, frozen_sections: bool
) -> tuple[list[_Slide], list[Problem]]:
    rows = [_Slide(*row) for row in manifest.select(*manifests.SCHEMA).iter_rows()]
    rows_by_slide = _rows_by_slide(slide_ids, rows)
    used = {row.slide_id for found in rows_by_slide.values() for row in found}
    spare_rows = [row.slide_id for row in rows if row.slide_id not in used]
    near_rows = NearIds(map(slide_id_in, spare_rows))
    near_files = NearIds(name for name in slide_ids if name not in rows_by_slide)
    slides = [
        _merged(name, rows_by_slide[name]) if name in rows_by_slide else _unlisted(name, near_rows)
        for name in slide_ids
    ]
    problems = [Problem(slide.slide_id, slide.exclusion) for slide in slides if slide.exclusion]
    unneeded = 0
    for name in spare_rows:
        barcode = parse_barcode(slide_id_in(name))
        if barcode and _exclusion(barcode, frozen_sections):
            unneeded += 1
            continue
        message = "This manifest row has no slide file. Add the file, or correct the row."
        problems.append(Problem(name, message + near_files.hint(slide_id_in(name))))
    if unneeded:
        message = "These have no slide file, but would be excluded as frozen or normal tissue."
        problems.append(Problem(f"{unneeded:,} manifest rows", message))
    return slides, problems


def _rows_by_slide(slide_ids: Sequence[str], rows: list[_Slide]) -> dict[str, list[_Slide]]:
    files = Ids(slide_ids)
    exact, loose = defaultdict(list), defaultdict(list)
    for row in rows:
        name = row.slide_id if row.slide_id in files.exact else slide_id_in(row.slide_id)
        if name in files.exact:
            exact[name].append(row)
        # The id of a.ome.tif is a.ome, which people call a.
        elif slide := files.find(name) or files.find(row.slide_id) or files.find(f"{name}.ome"):
            loose[slide].append(row)
    return {**loose, **exact}


def _merged(slide_id: str, rows: list[_Slide]) -> _Slide:
    patients = set(one_spelling(row.patient_id for row in rows))
    sites = {row.site for row in rows} - {None}
    sizes = {row.mpp for row in rows} - {None}
    if max(len(patients), len(sites), len(sizes)) > 1:
        names = listed([row.slide_id for row in rows])
        reason = f"The manifest rows {names} all name this slide, but disagree. Keep one of them."
        return _Slide(slide_id, exclusion=reason)
    return _Slide(slide_id, patients.pop(), next(iter(sites), None), next(iter(sizes), None))


def _unlisted(slide_id: str, near_rows: NearIds) -> _Slide:
    if patient := _patient_in(slide_id):
        return _Slide(slide_id, patient)
    reason = "The slide is not in the manifest, so its patient is unknown. Add a row for it."
    return _Slide(slide_id, exclusion=reason + near_rows.hint(slide_id))


def _respell_patients(
    slides: list[_Slide], clinical_ids: Iterable[str]
) -> tuple[list[_Slide], list[Problem]]:
    """One patient under two spellings could fall on both sides of a validation."""
    clinical = PatientIds(clinical_ids)
    given = sorted({slide.patient_id for slide in slides if slide.patient_id is not None})
    spellings: dict[str | None, str | None] = {name: clinical.find(name) for name in given}
    unknown = [name for name in given if spellings[name] is None]
    spellings |= zip(unknown, one_spelling(unknown), strict=True)
    problems = [
        Problem(name, f"Read as the patient '{spellings[name]}'. If they are two, rename one.")
        for name in unknown
        if spellings[name] != name
    ]
    return [s._replace(patient_id=spellings.get(s.patient_id)) for s in slides], problems


def _completed(slide: _Slide, sites: dict[str, str | None], frozen_sections: bool) -> _Slide:
    barcode = parse_barcode(slide.slide_id)
    site = slide.site or sites.get(slide.patient_id or "") or (barcode.site if barcode else None)
    exclusion = slide.exclusion or (_exclusion(barcode, frozen_sections) if barcode else None)
    return slide._replace(site=site, exclusion=exclusion)


def _exclusion(barcode: Barcode, frozen_sections: bool) -> str | None:
    if barcode.is_normal:
        return "The TCGA barcode marks normal tissue."
    if barcode.is_frozen and not frozen_sections:
        return "The TCGA barcode marks a frozen section. To use it, set `frozen_sections: true`."
    return None


def _unmatched_patients(slides: list[_Slide], clinical_ids: Collection[str]) -> list[Problem]:
    with_slides = {slide.patient_id for slide in slides if slide.patient_id}
    usable = {slide.patient_id for slide in slides if slide.patient_id and not slide.exclusion}
    unknown, slideless = usable.difference(clinical_ids), set(clinical_ids) - with_slides
    near_unknown, near_slideless = NearIds(unknown), NearIds(slideless)
    no_row = (
        "This patient has slides but no clinical row, so no outcome. Add one, or correct the id."
    )
    all_excluded = "Every slide of this patient is excluded; each slide's reason says why."
    return [
        *(Problem(name, no_row + near_slideless.hint(name)) for name in sorted(unknown)),
        *(Problem(name, _NO_SLIDE + near_unknown.hint(name)) for name in sorted(slideless)),
        *(
            Problem(name, all_excluded)
            for name in sorted(with_slides - usable)
            if name in clinical_ids
        ),
    ]
