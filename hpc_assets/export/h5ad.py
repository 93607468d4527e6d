"""An AnnData file that is filled a block of rows at a time, as its on-disk format allows."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray


class Block(NamedTuple):
    names: pl.Series
    obs: pl.DataFrame
    """An `Enum` column becomes a categorical."""
    x: NDArray[np.float32]
    spatial: NDArray[np.float64]


def write_h5ad(path: Path, n_rows: int, blocks: Iterable[Block], uns: Mapping[str, Any]) -> None:
    """All blocks have the same columns, and `n_rows` rows between them."""
    import h5py

    with path.open("r+b") as raw, h5py.File(raw, "w") as file:
        start = 0
        datasets: dict[str, Any] = {}
        for block in blocks:
            arrays = _arrays(block)
            datasets = datasets or _lay_out(file, n_rows, block, arrays, uns)
            for name, array in arrays.items():
                datasets[name][start : start + len(block.x)] = array
            start += len(block.x)
    assert start == n_rows


def _arrays(block: Block) -> dict[str, NDArray[Any]]:
    arrays: dict[str, NDArray[Any]] = {"X": block.x, "obsm/spatial": block.spatial}
    arrays["obs/_index"] = block.names.to_numpy()
    for column in block.obs:
        if isinstance(column.dtype, pl.Enum):
            codes = column.to_physical().cast(pl.Int32).fill_null(-1)
            arrays[f"obs/{column.name}/codes"] = codes.to_numpy()
        else:
            arrays[f"obs/{column.name}"] = column.to_numpy()
    return arrays


def _lay_out(
    file: Any, n_rows: int, first: Block, arrays: Mapping[str, NDArray[Any]], uns: Mapping[str, Any]
) -> dict[str, Any]:
    import h5py
    import pandas as pd
    from anndata.io import write_elem

    dimensions = pd.Index([f"z{number}" for number in range(first.x.shape[1])], dtype=object)
    _mark(file, "anndata", "0.1.0")
    write_elem(file, "var", pd.DataFrame(index=dimensions))
    write_elem(file, "uns", dict(uns))
    for name in ("obsm", "varm", "obsp", "varp", "layers"):
        write_elem(file, name, {})
    obs = _mark(file.create_group("obs"), "dataframe")
    obs.attrs.update({"_index": "_index", "column-order": first.obs.columns})
    for name, dtype in first.obs.schema.items():
        if isinstance(dtype, pl.Enum):
            group = _mark(obs.create_group(name), "categorical")
            group.attrs["ordered"] = False
            write_elem(group, "categories", dtype.categories.to_numpy())
    datasets = {}
    for name, array in arrays.items():
        is_text = array.dtype == object
        stored_as = h5py.string_dtype() if is_text else array.dtype
        dataset = file.create_dataset(name, (n_rows, *array.shape[1:]), stored_as)
        datasets[name] = _mark(dataset, "string-array" if is_text else "array")
    return datasets


def _mark(element: Any, encoding: str, version: str = "0.2.0") -> Any:
    element.attrs.update({"encoding-type": encoding, "encoding-version": version})
    return element
