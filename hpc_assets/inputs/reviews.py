"""People's decisions to keep or drop artefact clusters."""

import polars as pl

from hpc_assets.inputs.header import Columns
from hpc_assets.inputs.numbers import read_numbers
from hpc_assets.inputs.spelling import folded, quoted
from hpc_assets.inputs.table import Table, read_table
from hpc_assets.study.tables import TableSource

COLUMNS = Columns(required=("clustering", "cluster", "decision"), optional="reviewer")
SCHEMA = pl.Schema(
    {"clustering": pl.String, "cluster": pl.Int32, "is_dropped": pl.Boolean, "reviewer": pl.String}
)
NO_DECISION = "is not a decision. Write keep or drop, or leave it empty."
# Yes and no are left out: they could answer either "keep it?" or "is it an artefact?".
_IS_DROPPED = dict.fromkeys(
    ("keep", "kept", "retain", "retained", "include", "included", "tissue"), False
) | dict.fromkeys(
    (
        *("drop", "dropped", "remove", "removed", "exclude", "excluded"),
        *("discard", "discarded", "artefact", "artifact"),
    ),
    True,
)


def read_artefact_reviews(source: TableSource) -> pl.DataFrame:
    """One row for each decided cluster, sorted. Reviewers who agree are named together."""
    table = read_table(source, COLUMNS, may_be_empty=True)
    table = table.rows([text is not None for text in table.column("decision")])
    clusters = list(zip(table.ids("clustering"), _cluster_numbers(table), strict=True))
    names = [f"{clustering} cluster {number}" for clustering, number in clusters]
    decisions = table.by_id(names, "decision", _decisions(table))
    reviewers: dict[str, set[str | None]] = {name: set() for name in names}
    for name, reviewer in zip(names, table.column("reviewer"), strict=True):
        reviewers[name].add(reviewer and " ".join(reviewer.split()))
    rows = [
        (*cluster, decisions[name], ", ".join(sorted(filter(None, reviewers[name]))) or None)
        for name, cluster in dict(zip(names, clusters, strict=True)).items()
    ]
    return pl.DataFrame(rows, SCHEMA, orient="row").sort("clustering", "cluster")


def _cluster_numbers(table: Table) -> list[int]:
    numbers = read_numbers(table, "cluster", may_reach_thousands=False)
    for index, (text, number) in enumerate(zip(table.ids("cluster"), numbers, strict=True)):
        if number is None or not (number.is_integer() and 0 <= number < 2**31):
            message = f"{quoted(text)} is not a cluster's number. Write one number in each row."
            raise table.error("cluster", index, message)
    return [int(number) for number in numbers if number is not None]


def _decisions(table: Table) -> list[bool]:
    words = table.ids("decision")
    for index, word in enumerate(words):
        if is_dropped(word) is None:
            raise table.error("decision", index, f"{quoted(folded(word))} {NO_DECISION}")
    return [bool(is_dropped(word)) for word in words]


def is_dropped(word: str) -> bool | None:
    """None if it is not recognised."""
    return _IS_DROPPED.get(folded(word).removesuffix("."))
