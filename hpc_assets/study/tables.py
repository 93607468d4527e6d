"""Where a user's table is, and how to read it."""

from typing import Literal

from pydantic import Field

from hpc_assets.study.paths import Source, StudyPath

FOLLOW_UP_FILE = "follow_up.tsv"


class TableSource(Source):
    path: StudyPath
    """CSV or TSV (also gzipped), Excel or Parquet."""
    sheet: str | None = None
    """Sheet of an Excel file. By default, the first."""
    columns: dict[str, str] = Field({})
    """Our column names mapped to the file's, as in `{patient_id: case}`."""
    where: dict[str, str | tuple[str, ...]] = Field({})
    """Keep rows whose column has this value, or one of these."""
    time_unit: Literal["days", "months", "years"] | None = None
    """Unit of `<endpoint>_time` columns."""
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    """Order of day, month and year in dates such as `03/04/2020`, if the table does not show it."""


class ExpressionSource(TableSource):
    values: Literal["auto", "counts", "normalised"] = "auto"
    """`counts` are scaled to counts per million, and `normalised` values are left as they are."""
