"""Numbers written with either decimal mark, and with or without thousands separators."""

import math
import re

from hpc_assets.inputs.spelling import quoted
from hpc_assets.inputs.table import Table

# The minus sign, and the full-width signs of East Asian keyboards.
_ASCII_SIGNS = str.maketrans("\u2212\uff0d\uff0e\uff0c", "--.,")
NOTATIONS = {
    mark: re.compile(
        rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{other}\s'\u2019]\d{{3}})+)(?:[{mark}]\d*)?"
        rf"|[{mark}]\d+)(?:[eE][+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


def read_numbers(table: Table, name: str, *, may_reach_thousands: bool) -> list[float | None]:
    """None where a cell is missing or is not a number.

    `1,234` and `1.234` have two readings, and follow the decimal mark that the column's other
    cells show. Where 1234 makes no sense it is never the reading, and `1.234` needs no proof.
    """
    texts = table.column(name)
    readings = {text: readings_of(text) for text in set(texts) if text is not None}
    marks = {mark for found in readings.values() if len(found) == 1 for mark in found}
    numbers: list[float | None] = []
    for index, text in enumerate(texts):
        found = {} if text is None else readings[text]
        if len(set(found.values())) < 2:
            numbers.append(next(iter(found.values()), None))
        elif len(marks) == 1 and (may_reach_thousands or min(marks) in str(text)):
            numbers.append(found[min(marks)])
        elif "." in str(text) and not may_reach_thousands:
            numbers.append(found["."])
        else:
            small, large = sorted(found.values(), key=abs)
            raise table.error(
                name,
                index,
                f"{quoted(text)} could be {large:g} or {small:.4f}. Write one of those, or save "
                "the column without thousands separators.",
            )
    return numbers


def readings_of(text: str) -> dict[str, float]:
    """The value under each decimal mark that gives a number."""
    text = text.translate(_ASCII_SIGNS)
    values = {
        mark: float(re.sub(rf"[^\deE+\-{mark}]", "", text).replace(",", "."))
        for mark, notation in NOTATIONS.items()
        if notation.fullmatch(text)
    }
    return {mark: value for mark, value in values.items() if math.isfinite(value)}
