"""Answers into the lake's journal, and back."""

from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from hpc_assets.assessment.answers import Answer, Guess, Log, Unblinding
from hpc_assets.errors import StudyError
from hpc_assets.lake.files import digest
from hpc_assets.lake.journal import Journal

_ANSWER: TypeAdapter[Answer] = TypeAdapter(Answer)


def save_answers(lake_root: Path, *answers: Answer) -> None:
    """A question of the test takes one answer, so that a second click changes nothing."""
    rows = [
        (
            each.model_dump_json(),
            digest(each.topic) if isinstance(each, Guess | Unblinding) else None,
        )
        for each in answers
    ]
    Journal(lake_root).append(rows)


def read_answers(lake_root: Path, after: int = 0) -> list[tuple[int, str, Answer]]:
    journal = Journal(lake_root)
    try:
        return [
            (id_, at, _ANSWER.validate_json(content)) for id_, at, content in journal.read(after)
        ]
    except ValidationError as error:
        raise StudyError(
            f"{journal.path} holds an answer that this version cannot read. Upgrade hpc-assets."
        ) from error


def read_log(lake_root: Path) -> Log:
    return Log(read_answers(lake_root))
