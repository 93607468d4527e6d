"""Each patient's molecular subtype, from a plain table, CMSclassifier or the published labels."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import polars as pl

from hpc_assets.errors import Problem
from hpc_assets.inputs.barcodes import parse_barcode
from hpc_assets.inputs.header import Columns, mapped_titles
from hpc_assets.inputs.layout import Layout
from hpc_assets.inputs.numbers import readings_of
from hpc_assets.inputs.patient_rows import patient_rows
from hpc_assets.inputs.spelling import folded, listed, one_spelling, plain_name
from hpc_assets.inputs.table import Table, read_table
from hpc_assets.study.tables import TableSource


class _WrittenByR(Layout):
    def titles_in(self, header: Sequence[str]) -> dict[str, str]:
        """`write.csv` puts the samples' names in a first column without a title."""
        row_names = {} if header[0].strip() else {"patient_id": header[0]}
        return row_names | super().titles_in(header)


# Guinney et al. 2015. The other two columns are the methods that this one combines.
_FINAL = "cms_final_network_plus_rfclassifier_in_nonconsensus_samples"
# The names in the details of `classifyCMS`, in its whole result, and in its `predictedCMS`.
_RF, _SSP = (f"{name}_predictedcms predictedcms_{name} {name}" for name in ("rf", "ssp"))
_METHODS = ("subtype_rf", "subtype_ssp")
COLUMNS = Columns(
    required=("patient_id",),
    optional="",
    further=("subtype", *_METHODS),
    layouts=(
        Layout(("sample", _FINAL), {"patient_id": "sample", "subtype": _FINAL}),
        _WrittenByR(
            (_RF, _SSP), {"patient_id": "sample sample_id", "subtype_rf": _RF, "subtype_ssp": _SSP}
        ),
    ),
)
SCHEMA = pl.Schema({"patient_id": pl.String, "subtype": pl.String})
_UNCLASSIFIED = re.compile(
    r"nolbl|unk|none|no_?(label|call)|non_?consensus|indeterminate"
    r"|(un|not_)(classified|classifiable|assigned|determined|labell?ed)"
)


@dataclass(frozen=True)
class Subtypes:
    labels: pl.DataFrame
    """patient_id, subtype; sorted by patient. The subtype is null where it is unclassified."""
    problems: list[Problem]
    columns: list[str]
    """The file's columns that gave the labels. Two had to agree."""


def read_subtypes(source: TableSource, patients: Collection[str] | None = None) -> Subtypes:
    """The labels of `patients`, in their spelling, or else of everyone in the table."""
    table = read_table(source, COLUMNS)
    columns = _label_columns(source, table)
    names = table.ids("patient_id")
    if patients is None:
        patients = {b.patient_id if (b := parse_barcode(name)) else name for name in names}
    (owners, problems), calls = patient_rows(table, patients), _agreed_calls(table, columns)
    ids = list(owners.values())
    labels = table.only(owners).by_id(ids, columns[0], [calls[row] for row in owners])
    rows = [(patient, labels.get(patient)) for patient in sorted(set(ids))]
    titles = [table.titles[name] for name in columns]
    if "subtype" in table.titles and "subtype" not in columns and not _mapped(source):
        message = (
            f"Column 'subtype' is not read, as the labels are where {listed(titles)} agree. To "
            "read it instead, set `columns: {subtype: subtype}`."
        )
        problems.append(Problem(source.path.name, message))
    return Subtypes(pl.DataFrame(rows, SCHEMA, orient="row"), problems, titles)


def _mapped(source: TableSource) -> list[str]:
    return [name for name in COLUMNS.further if name in mapped_titles(source)]


def _label_columns(source: TableSource, table: Table) -> list[str]:
    methods, mapped = [name for name in _METHODS if name in table.titles], _mapped(source)
    if methods and mapped != ["subtype"] and (len(methods) == 2 or mapped):
        return methods
    if "subtype" not in table.titles and not methods:
        # Raises the error that lists the file's columns.
        read_table(source, replace(COLUMNS, required=("patient_id", "subtype")))
    return ["subtype"] if "subtype" in table.titles else methods


def _agreed_calls(table: Table, columns: list[str]) -> list[str | None]:
    calls = one_spelling(_class_of(text) for name in columns for text in table.column(name))
    # Beside CMS classes it stands for no call, but in other schemes, such as Lauren's, for a class.
    named = {call for call in calls if call and folded(call) != "mixed"}
    if named and named <= {"CMS1", "CMS2", "CMS3", "CMS4"}:
        calls = [call if call in named else None for call in calls]
    count = len(table.row_numbers)
    return [a if a == b else None for a, b in zip(calls[:count], calls[-count:], strict=True)]


def _class_of(text: str | None) -> str | None:
    if text is None or _UNCLASSIFIED.fullmatch(plain_name(text)):
        return None
    if cms := re.fullmatch(r"cms[ _-]?([1-4])", folded(text)):
        return f"CMS{cms[1]}"
    # A column of whole numbers with gaps is often saved as decimals.
    numbers = readings_of(text).values()
    return f"{min(numbers, key=abs):.15g}" if numbers else " ".join(text.split())
