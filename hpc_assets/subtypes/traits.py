"""Whether the patients whom only the image calls a class resemble those whom the labels do."""

from collections.abc import Iterator
from typing import NamedTuple

import polars as pl
from scipy import stats

from hpc_assets.errors import NotEstimableError
from hpc_assets.subtypes.fdr import q_values

_SCHEMA = pl.Schema(
    dict.fromkeys(("subtype", "trait", "level"), pl.String())
    | dict.fromkeys(("n_classified", "n_reclassified"), pl.Int64())
    | dict.fromkeys(("classified", "reclassified", "p"), pl.Float64())
    | {"tested_level": pl.String()}
)
_TEST = ["subtype", "trait", "tested_level"]


class _Compared(NamedTuple):
    level: str | None
    classified: float | None
    reclassified: float | None
    p: float | None
    tested_level: str | None = None
    """None where the trait has one test, as two levels do."""


def compare_traits(calls: pl.DataFrame, traits: pl.DataFrame) -> pl.DataFrame:
    """A row for each class, trait and level, with shares or medians, `p`, and `q` over them all.

    `calls` has patient_id, call, label and label_status. `traits` has patient_id, trait, and
    number or level.
    """
    is_classified = pl.col("label_status") == "classified"
    known = (
        calls.filter(pl.col("label_status").is_in(["classified", "unclassified"]))
        .select(
            "patient_id",
            subtype=pl.when(is_classified).then("label").otherwise("call"),
            is_classified=is_classified,
        )
        .join(traits, on="patient_id")
    )
    for status, flag in (("classified", True), ("unclassified", False)):
        if flag not in known["is_classified"]:
            raise NotEstimableError(
                f"No patient whom the `subtypes` table leaves {status} has both a call and a "
                "trait, so there is nothing to compare. Add such patients if there are any."
            )
    rows = []
    for (trait,), values in known.partition_by("trait", as_dict=True).items():
        levels = values["level"].drop_nulls().unique().sort().to_list()
        for (subtype,), part in values.partition_by("subtype", as_dict=True).items():
            column = part["level" if levels else "number"]
            one, other = column.filter(part["is_classified"]), column.filter(~part["is_classified"])
            for found in _shares(one, other, levels) if levels else [_medians(one, other)]:
                rows.append((subtype, trait, found.level, len(one), len(other), *found[1:]))
    return _with_q(pl.DataFrame(rows, _SCHEMA, orient="row")).sort("subtype", "trait", "level")


def _shares(one: pl.Series, other: pl.Series, levels: list[str]) -> Iterator[_Compared]:
    """Each level is tested against the rest, which is exact for any number of levels."""
    present = {*one, *other}
    is_testable = len(present) > 1 and min(len(one), len(other)) > 0
    for level in levels:
        table = [[len(g.filter(g == level)), len(g.filter(g != level))] for g in (one, other)]
        shares = [has / (has + lacks) if has + lacks else None for has, lacks in table]
        p = float(stats.fisher_exact(table).pvalue) if is_testable and level in present else None
        yield _Compared(level, shares[0], shares[1], p, level if len(present) > 2 else None)


def _medians(one: pl.Series, other: pl.Series) -> _Compared:
    is_testable = len({*one, *other}) > 1 and min(len(one), len(other)) > 0
    p = float(stats.mannwhitneyu(one.to_numpy(), other.to_numpy()).pvalue) if is_testable else None
    return _Compared(None, one.quantile(0.5, "linear"), other.quantile(0.5, "linear"), p)


def _with_q(rows: pl.DataFrame) -> pl.DataFrame:
    tests = rows.drop_nulls("p").group_by(_TEST).agg(pl.min("p"))
    tests = tests.select(*_TEST, q=q_values(tests["p"]))
    return (
        rows.join(tests, on=_TEST, how="left", nulls_equal=True)
        .with_columns(q=pl.when(pl.col("p").is_not_null()).then("q"))
        .drop("tested_level")
    )
