"""A bundle's tables and models, checked and stored in the lake."""

import hashlib
import io

import polars as pl
from safetensors import SafetensorError, deserialize

from hpc_assets.lake.commit import Address, Stored
from hpc_assets.lake.files import write_atomically
from hpc_assets.lake.schema import SchemaError, Table
from hpc_assets.lake.store import Lake
from hpc_assets.pipeline.bundle.archive import Archive
from hpc_assets.pipeline.bundle.contents import CARRIED, model_member, rows_member
from hpc_assets.pipeline.models.cox import CHOSEN_MODEL, CHOSEN_RESOLUTION
from hpc_assets.pipeline.subtypes.model import SUBTYPE_MODEL
from hpc_assets.study.bundle import BUNDLED

MAX_ROWS = 1_000_000


def unpack(archive: Archive, lake: Lake, table: Table, address: Address) -> Stored:
    """One partition, with `fold` and `cohort` filled in, and nulls for what was left behind."""
    carried, member = CARRIED[table], rows_member(table, address)
    rows = _rows(archive, table, member) if carried.columns else table.empty()
    if table in (CHOSEN_MODEL, CHOSEN_RESOLUTION) and rows.height != 1:
        raise archive.damaged(f"{member!r} has {rows.height} rows, not 1")
    model = _model(archive, model_member(table, address)) if carried.has_model(rows) else None
    if table == SUBTYPE_MODEL:
        rows = rows.hstack(_classifiers(archive, lake, address, rows["variant"]))
    labels = {"cohort": BUNDLED, **address.partition}
    lacking = (column for column in table.columns if column.name not in rows.columns)
    rows = rows.with_columns(pl.lit(labels.get(c.name), c.dtype).alias(c.name) for c in lacking)
    try:
        stored = lake.put(table, rows, model)
    except SchemaError as error:
        raise archive.damaged(f"{member!r} breaks its schema ({error})") from error
    named = tuple(sorted(rows["file"])) if table == SUBTYPE_MODEL else ()
    return stored.model_copy(update={"named": named})


def _rows(archive: Archive, table: Table, member: str) -> pl.DataFrame:
    carried = [column for column in table.columns if column.name in CARRIED[table].columns]
    scan = pl.scan_parquet(io.BytesIO(archive.read(member)))
    try:
        found = dict(scan.collect_schema())
        if found != {c.name: c.dtype for c in carried if c.name in found or not c.is_later}:
            raise archive.damaged(f"{member!r} does not have the columns of {table.name}")
        if scan.select(pl.len()).collect().item() > MAX_ROWS:
            raise archive.damaged(f"{member!r} has over {MAX_ROWS:,} rows")
        return scan.collect()
    except pl.exceptions.PolarsError as error:
        raise archive.damaged(f"{member!r} is not Parquet") from error


def _model(archive: Archive, member: str) -> bytes:
    content = archive.read(member)
    try:
        deserialize(content)  # type: ignore[no-untyped-call]
    except SafetensorError as error:
        raise archive.damaged(f"{member!r} is not safetensors") from error
    return content


def _classifiers(
    archive: Archive, lake: Lake, address: Address, variants: pl.Series
) -> pl.DataFrame:
    rows = []
    for variant in variants:
        content = _model(archive, model_member(SUBTYPE_MODEL, address, variant))
        sha256 = hashlib.sha256(content).hexdigest()
        file = f"models/{SUBTYPE_MODEL.name}/{sha256[:32]}.safetensors"
        write_atomically(lake.root / file, content)
        rows.append((file, sha256))
    return pl.DataFrame(rows, {"file": pl.String, "sha256": pl.String}, orient="row")
