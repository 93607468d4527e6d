"""Reading `study.yaml`."""

import difflib
import os
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from hpc_assets.errors import StudyError
from hpc_assets.study.model import Study
from hpc_assets.study.settings import Section

MAX_BYTES = 1_000_000


def study_path(given: Path | None = None) -> Path:
    path = (given or Path(os.environ.get("HPC_STUDY") or "study.yaml")).absolute()
    return path / "study.yaml" if path.is_dir() else path


def load_study(path: Path) -> Study:
    if not path.is_file():
        raise StudyError(
            f"{path} does not exist. Name a study with --study or HPC_STUDY, "
            "write one with `hpc init`, or try `hpc demo`."
        )
    if path.stat().st_size > MAX_BYTES:
        raise StudyError(f"{path} is over {MAX_BYTES:,} bytes. Check that it is the study file.")
    try:
        with path.open("rb") as file:
            content = yaml.load(file, _TextLoader)
    except yaml.YAMLError as error:
        raise StudyError(f"{path} is not valid YAML. Correct this: {error}") from error
    if not isinstance(content, dict):
        raise StudyError(f"{path} holds no settings. `hpc init` writes an example.")
    try:
        return Study.model_validate(content, context={"folder": path.absolute().parent})
    except ValidationError as error:
        problems = "".join(f"\n  {_describe(problem)}" for problem in error.errors())
        raise StudyError(f"Correct these settings in {path}:{problems}") from error


class _TextLoader(yaml.BaseLoader):
    """Leaves types to the model, so a cohort `007` or an arm `no` stays text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        mapping = super().construct_mapping(node, deep)
        seen = set()
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.MarkedYAMLError(
                    None, None, f"'{key.value}' is set twice", key.start_mark
                )
            seen.add(key.value)
        return mapping

    def construct_scalar(self, node: yaml.ScalarNode | yaml.MappingNode) -> Any:
        is_plain = isinstance(node, yaml.ScalarNode) and node.style is None
        return None if is_plain and node.value in ("", "~", "null") else node.value


def _describe(problem: ErrorDetails) -> str:
    place = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        known = {key for section in Section.__subclasses__() for key in section.model_fields}
        key = str(problem["loc"][-1])
        if key in known:
            return f"{place}: this key belongs in another section; check its indentation"
        nearest = difflib.get_close_matches(key.lower(), known, n=1)
        return f"{place}: unknown key" + (f"; did you mean '{nearest[0]}'?" if nearest else "")
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] in ("tuple_type", "list_type"):
        message = "should be a list, as in [a, b]"
    elif problem["loc"][-1:] == ("[key]",):
        message = "a name takes up to 64 letters, digits, spaces, hyphens and single dots"
    elif problem["input"] is None:
        message = "has no value; give it one, or delete the line"
    return f"{place}: {message}" if place else message
