"""Paths in `study.yaml`, which are relative to it."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, ValidationInfo


def from_study_folder(path: Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    return folder / path.expanduser()


StudyPath = Annotated[Path, AfterValidator(from_study_folder)]
