"""Survival from GDC's clinical download, which spreads it over several columns and two files."""

from dataclasses import replace

from hpc_assets.errors import Problem, StudyError
from hpc_assets.inputs.header import Columns
from hpc_assets.inputs.layout import Layout
from hpc_assets.inputs.numbers import read_numbers, readings_of
from hpc_assets.inputs.portals import GDC, GDC_PATIENT, IS_PRIMARY, LAST_CONTACT
from hpc_assets.inputs.spelling import folded, quoted
from hpc_assets.inputs.table import Table, read_table
from hpc_assets.inputs.vocabulary import event_of
from hpc_assets.study.tables import FOLLOW_UP_FILE, TableSource

_DAYS = "days_to_follow_up"
_FOLLOW_UP = Columns(
    required=("patient_id", _DAYS),
    optional="(?!)",
    layouts=(Layout((GDC_PATIENT, _DAYS), {"patient_id": GDC_PATIENT, _DAYS: _DAYS}),),
)


def with_gdc_columns_combined(table: Table) -> Table:
    """The time is to death, else to the last follow-up. Other cancers give no stage or time."""
    if table.layout is not GDC:
        return table
    is_other = [folded(text or "") == "false" for text in table.column(IS_PRIMARY)]
    cells, titles = dict(table.cells), dict(table.titles)
    for name in table.from_layout & {"stage", LAST_CONTACT}:
        cells[name] = [None if other else t for t, other in zip(cells[name], is_other, strict=True)]
    if "os_days" not in table.from_layout:
        return replace(table, cells=cells)
    visits, problems = _last_visits(table)
    ids, contacts = table.column("patient_id"), cells[LAST_CONTACT]
    for patient, contact in zip(ids, contacts, strict=True):
        if patient in visits and contact:
            visits[patient] = max([visits[patient], *readings_of(contact).values()])
    contacts = [f"{visits[p]:g}" if p in visits else c for p, c in zip(ids, contacts, strict=True)]
    cells["os_days"] = [death or c for death, c in zip(cells["os_days"], contacts, strict=True)]
    titles["os_days"] += f"' or '{titles[LAST_CONTACT]}"
    combined = replace(table, cells=cells, titles=titles, problems=table.problems + problems)
    _require_the_living(combined)
    return combined


def _last_visits(table: Table) -> tuple[dict[str | None, float], list[Problem]]:
    """From the file that comes with clinical.tsv, and has a row for each visit."""
    path = table.path.with_name(FOLLOW_UP_FILE)
    if not path.is_file():
        return {}, []
    try:
        visits = read_table(TableSource(path=path), _FOLLOW_UP, may_be_empty=True)
    except StudyError as error:
        return {}, [Problem(str(path), f"No follow-up is read from this file. {error}")]
    latest: dict[str | None, float] = {}
    numbers = read_numbers(visits, _DAYS, may_reach_thousands=True)
    for index, (patient, days) in enumerate(zip(visits.column("patient_id"), numbers, strict=True)):
        if days is not None:
            latest[patient] = max(days, latest.get(patient, days))
        elif text := visits.column(_DAYS)[index]:
            raise visits.error(_DAYS, index, f"{quoted(text)} is not a number. Download it again.")
    return latest, []


def _require_the_living(table: Table) -> None:
    """Without its censored patients, a cohort would look as if everyone had died."""
    rows = list(zip(*map(table.column, ("patient_id", "os_event", "os_days")), strict=True))
    living = {patient for patient, status, _ in rows if event_of(status or "") is False}
    untimed = living - {patient for patient, _, days in rows if days}
    if 2 * len(untimed) > len(living):
        raise StudyError(
            f"{table.path} gives no follow-up time for {len(untimed):,} of {len(living):,} living "
            f"patients, so survival would be biased. GDC keeps it in {FOLLOW_UP_FILE}: put that "
            "file of the same download beside this one, or use the TCGA Clinical Data Resource."
        )
