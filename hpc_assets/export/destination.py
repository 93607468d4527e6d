"""Where an export may go, and files that appear there whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel

from hpc_assets.errors import StudyError
from hpc_assets.study.model import Study

# No folder of inputs is searched for these, so they may lie beside the slides.
_HARMLESS = {".csv", ".tsv", ".parquet", ".xlsx", ".h5ad", ".zip"}


def refuse_protected(out: Path, study: Study) -> None:
    """Any lake, and the study's inputs, also by way of a link."""
    for path in (out.parent.resolve() / out.name, out.resolve()):
        places = (path, *path.parents)
        if lake := next((place for place in places if (place / "lake.json").exists()), None):
            raise StudyError(f"{out} is in the lake {lake}. Name a place outside it.")
        for key, source in (*_paths(study), *_paths(study.folds_file, "folds.file")):
            if _is_same(path, source):
                raise StudyError(
                    f"{out} is the study's `{key}`, and is left as it is. Name another."
                )
            if path.suffix.lower() not in _HARMLESS and any(_is_same(p, source) for p in places):
                raise StudyError(f"{out} is inside the study's `{key}`. Name a place outside it.")


def require_suffix(out: Path, *suffixes: str) -> str:
    if out.is_dir():
        raise StudyError(f"--out is the folder {out}. Name a file, such as {out}/a{suffixes[0]}.")
    if out.suffix.lower() not in suffixes:
        raise StudyError(f"--out is {out}. Name a file that ends in {' or '.join(suffixes)}.")
    return out.suffix.lower()


@contextmanager
def atomic_path(out: Path) -> Iterator[Path]:
    """An empty file that becomes `out`, for libraries that want to open a name themselves."""
    partial = out.with_name(f".{uuid.uuid4().hex}.partial")
    with explaining(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("xb") as file:
                yield partial
                os.fsync(file.fileno())
            partial.replace(out)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def explaining(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StudyError(
            f"Cannot write {out} ({error}). Check the path, its rights and the free disk space, "
            "and that no program has it open."
        ) from error


def megabytes(path: Path) -> str:
    return f"{path.stat().st_size / 1e6:,.1f} MB"


def _paths(value: object, key: str = "") -> Iterator[tuple[str, Path]]:
    """Every path in study.yaml, with its key."""
    if isinstance(value, Path):
        yield key.removeprefix(".").removesuffix(".path"), value
    elif isinstance(value, BaseModel | dict):
        for name, part in dict(value).items():
            yield from _paths(part, f"{key}.{name}")


def _is_same(path: Path, other: Path) -> bool:
    if os.path.exists(path) and os.path.exists(other):
        return path.samefile(other)
    return path == other.resolve()
