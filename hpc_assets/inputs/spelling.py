"""Comparing and quoting text that people typed."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from itertools import islice


def folded(text: str) -> str:
    """The same for texts that differ only in letter case, spacing or Unicode normal form."""
    return " ".join(unicodedata.normalize("NFKD", text).casefold().split())


def plain_name(title: str) -> str:
    """`OS (days)`, `os.days` and ` OS Days` are all `os_days`."""
    return "_".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", title).lower()))


def one_spelling(values: Iterable[str | None]) -> list[str | None]:
    """Gives values that fold alike one spelling, which does not depend on their order."""
    values = list(values)
    distinct = sorted({value for value in values if value is not None})
    chosen = {folded(value): value for value in distinct}
    return [None if value is None else chosen[folded(value)] for value in values]


def quoted(value: object) -> str:
    text = " ".join(str(value).split())
    return f"'{text}'" if len(text) <= 80 else f"'{text[:77]}...'"


def listed(values: Collection[object], most: int = 12) -> str:
    shown = ", ".join(map(quoted, islice(values, most))) or "none"
    return shown if len(values) <= most else f"{shown} and {len(values) - most:,} more"
