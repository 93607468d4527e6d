"""Rows that people add to a table and that are no data: totals, headings and footnotes."""

import re
from collections.abc import Sequence

_SUMMARY = re.compile(
    r"((grand |sub-? ?)?totals?|sum|mean|average|median|count)\W*(n ?= ?\d+\W*)?|n ?= ?\d+",
    re.IGNORECASE,
)
_NOTE = re.compile(
    r"[*\u2020\u2021]|(notes?|source|key|legend)\b|\S+\s+\S+\s+\S|.*:$", re.IGNORECASE
)


def is_note(text: str) -> bool:
    """A marked remark, or three words or more, which no id has."""
    return _NOTE.match(text.strip()) is not None


def is_remark(cells: Sequence[str]) -> bool:
    """A row that starts as a total does, or has only a note."""
    filled = (text for cell in cells if (text := cell.strip()))
    first = next(filled, "")
    if _SUMMARY.fullmatch(first):
        return True
    return len(cells) > 1 and is_note(first) and next(filled, None) is None
