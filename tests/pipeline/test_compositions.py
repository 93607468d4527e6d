import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy.stats import gmean

from hpc_assets.lake.duck import run_file
from hpc_assets.pipeline.hpcs.atlas import ATLAS, TILE_HPCS
from hpc_assets.pipeline.inputs.intake import SLIDES


def compose(counts, min_tiles):
    """`counts` is patients x HPCs. Each patient's tiles alternate between two slides."""
    labels = [
        ("c", 1.0, f"{patient}-{tile % 2}", hpc)
        for (patient, hpc), count in np.ndenumerate(counts)
        for tile in range(count)
    ]
    slides = [("c", f"{p}-{half}", f"P{p}") for p in range(len(counts)) for half in (0, 1)]
    schema = {name: TILE_HPCS.schema[name] for name in ("cohort", "resolution", "slide_id", "hpc")}
    frames = {
        TILE_HPCS: pl.DataFrame(labels, schema, orient="row"),
        SLIDES: pl.DataFrame(slides, ["cohort", "slide_id", "patient_id"], orient="row"),
        ATLAS: pl.DataFrame({"resolution": 1.0, "hpc": range(counts.shape[1])}),
    }
    with tempfile.TemporaryDirectory() as folder:
        views = {table: [Path(folder, f"{table.name}.parquet")] for table in frames}
        for table, frame in frames.items():
            frame.write_parquet(views[table][0])
        return run_file("compositions", views, min_tiles=min_tiles).sort("patient_id", "hpc")


def test_a_worked_example():
    # With 10 tiles, half a tile's share (0.05) is less than 1 / K^2 (0.111).
    result = compose(np.array([[8, 2, 0]]), min_tiles=10)
    shares = np.array([0.76, 0.19, 0.05])
    assert result["fraction"].to_list() == [0.8, 0.2, 0.0]
    np.testing.assert_allclose(result["clr"], np.log(shares / gmean(shares)), atol=1e-12)


@given(
    arrays(int, array_shapes(min_dims=2, max_dims=2, max_side=6), elements=st.integers(0, 30)),
    st.integers(1, 40),
)
def test_compositions_agree_with_numpy(counts, min_tiles):
    result, k = compose(counts, min_tiles), counts.shape[1]
    kept = np.flatnonzero(counts.sum(axis=1) >= min_tiles)
    assert result["patient_id"].to_list() == [f"P{p}" for p in kept for _ in range(k)]
    for row, clr in zip(counts[kept], result["clr"].to_numpy().reshape(-1, k), strict=True):
        delta = min(1 / k**2, 0.5 / row.sum())
        shares = np.where(row == 0, delta, row / row.sum() * (1 - delta * (row == 0).sum()))
        np.testing.assert_allclose(clr, np.log(shares / gmean(shares)), atol=1e-12)
    assert result["n_tiles"].to_list() == counts[kept].ravel().tolist()
