"""A slide's tiles in one file, with a Parquet index: JPEGs end to end, or rows of features."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import polars as pl
import simplejpeg
from numpy.typing import NDArray

from hpc_assets.errors import StudyError
from hpc_assets.lake.files import atomic_file
from hpc_assets.lake.store import read_files

OVERVIEW = "npz"
PARTS = ("jpegs", "npy", "parquet", "json", OVERVIEW)
_ROWS_AS_OBJECTS = 1024
"""A row takes ten times the memory as Python's objects that it does in a frame."""


@dataclass(frozen=True)
class Pack:
    lake_root: Path
    key: str

    def path(self, suffix: str) -> Path:
        return self.lake_root / f"pixels/{self.key[:2]}/{self.key}.{suffix}"

    def exists(self) -> bool:
        has_content = self.path("jpegs").exists() or self.path("npy").exists()
        return has_content and self.path("parquet").exists()

    def discard(self) -> None:
        for part in PARTS:
            self.path(part).unlink(missing_ok=True)

    def write(self, tiles: Iterable[tuple[dict[str, Any], NDArray[np.uint8]]], quality: int) -> int:
        """Store each tile's pixels and its row of the index. Returns the number of tiles."""
        # Chroma subsampling would smear the nuclei, which are a few pixels wide.
        options = [cv2.IMWRITE_JPEG_QUALITY, quality]
        options += [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
        parts, rows = [], []
        with atomic_file(self.path("jpegs")) as file:
            for row, rgb in tiles:
                _, jpeg = cv2.imencode(".jpg", cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), options)
                rows.append(row | {"offset": file.tell(), "length": file.write(jpeg.data)})
                if len(rows) == _ROWS_AS_OBJECTS:
                    parts.append(_as_index(rows))
                    rows = []
        parts += [_as_index(rows)] if rows else []
        index = pl.concat(parts).sort("tile_id") if parts else pl.DataFrame()
        with atomic_file(self.path("parquet")) as file:
            index.write_parquet(file)
        return index.height

    def write_features(self, index: pl.DataFrame, blocks: Iterable[NDArray[Any]]) -> None:
        """The blocks' rows, taken together, are in the order of the index."""
        with atomic_file(self.path("npy")) as file:
            for block in blocks:
                if not file.tell():
                    shape = (index.height, block.shape[1])
                    header = {"descr": block.dtype.str, "fortran_order": False, "shape": shape}
                    np.lib.format.write_array_header_1_0(file, header)
                file.write(block.tobytes())
        with atomic_file(self.path("parquet")) as file:
            index.write_parquet(file)

    def features(self) -> NDArray[Any]:
        """Mapped, so that only the rows which are used are read."""
        try:
            return np.asarray(np.load(self.path("npy"), mmap_mode="r"))
        except (ValueError, EOFError, FileNotFoundError) as error:
            message = f"{self.path('npy')} is damaged or gone. Delete what is left, and `hpc run`."
            raise StudyError(message) from error

    def index(self) -> pl.DataFrame:
        return read_files([self.path("parquet")])

    def read(self, offset: int, length: int) -> NDArray[np.uint8]:
        with self._jpegs.open("rb", buffering=0) as file:
            file.seek(offset)
            jpeg = file.read(length)
        try:
            return np.asarray(simplejpeg.decode_jpeg(jpeg, strict=True))
        except ValueError as error:
            raise StudyError(f"{self._jpegs} is damaged. Delete it, and run again.") from error

    @cached_property
    def _jpegs(self) -> Path:
        return self.path("jpegs")


def _as_index(rows: list[dict[str, Any]]) -> pl.DataFrame:
    # Given the rows themselves, Polars would build a series for each list in each of them.
    index = pl.DataFrame({name: np.array([row[name] for row in rows]) for name in rows[0]})
    return index.with_columns(pl.selectors.array().arr.to_list())
