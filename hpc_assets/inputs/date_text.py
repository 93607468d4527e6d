"""The dates that one cell may stand for."""

import calendar
import re
from datetime import date, timedelta

from hpc_assets.inputs.spelling import folded

ORDERS = ("dmy", "mdy", "ymd")
Parts = tuple[int, int, int]
"""Year, month and day, which may not make a date. A year of two digits has no century yet."""

_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july", "august"),
    *("september", "october", "november", "december"),
)
_TIME = re.compile(
    r"(?:t|,? |:)\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)? ?(?:[ap]m)? ?(?:z|utc|[+-][\d:]+)?$"
)
_SERIAL = re.compile(r"(?!(?:19|20)\d\d\b)([2-9]\d{3}|\d{5})(?:[.,]\d+)?")
_COMPACT = re.compile(r"((?:1[89]|20|99)\d\d)([019]\d)(\d\d)")
_PART = re.compile(r"\d+(?=st|nd|rd|th)|\d+|(?<=\d)(?:st|nd|rd|th)\b|[a-z]+|\?+")
_UNKNOWN_PART = re.compile(r"0+|\?+|x+|un|uk|nk|unk|99")
_YEAR = re.compile(r"\d\d|\d{4}")
# Zeros or nines; Excel's first and last day; the ends of the range that a database allows.
_PLACEHOLDER = re.compile(
    r"[0\W]+|(?:99\W?){2,4}9?|0+\W0?1\W(?:19)?00|0?1\W0+\W(?:19)?00|1|2958465"
    r"|0001\W01\W01|01\W01\W0001"
)
_PLACEHOLDER_DAYS = ((1, 1), (12, 30), (12, 31))
_PLACEHOLDER_YEARS = (1753, 1800, 1899, 1900, 1901, 1904, 2099, 2100, 2999, 3000, 4712)
# The day before Excel's first, allowing for the 29 February that it gives 1900.
_SERIAL_ZERO = date(1899, 12, 30)


def is_serial(text: str) -> bool:
    return _SERIAL.fullmatch(text) is not None


def readings_by_order(text: str) -> dict[str, Parts]:
    """A form that leaves no doubt has the same reading under every order."""
    text = _TIME.sub("", folded(text))
    if serial := _SERIAL.fullmatch(text):
        day = _SERIAL_ZERO + timedelta(int(serial[1]))
        return dict.fromkeys(ORDERS, (day.year, day.month, day.day))
    parts = list(compact.groups()) if (compact := _COMPACT.fullmatch(text)) else _parts(text)
    if len(parts) != 3 or re.search(r"[^\w./, -]", text):
        return {}
    found = {
        order: reading
        for order in ORDERS
        if (reading := _reading(**dict(zip(order, parts, strict=True))))
    }
    if parts[1].isalpha() and "dmy" in found:
        # Nobody writes the year first in 15-Mar-20.
        return dict.fromkeys(ORDERS, found["dmy"])
    if found and (len(parts[0]) == 4 or parts[0].isalpha()):
        return dict.fromkeys(ORDERS, next(iter(found.values())))
    return found


def is_placeholder(text: str) -> bool:
    """What a database or a spreadsheet writes where there is no date."""
    text = _TIME.sub("", folded(text))
    if _PLACEHOLDER.fullmatch(text):
        return True
    return any(
        year == 9999 or (year in _PLACEHOLDER_YEARS and (month, day) in _PLACEHOLDER_DAYS)
        for year, month, day in readings_by_order(text).values()
    )


def is_partial(text: str) -> bool:
    """A year, perhaps with a month, and with nothing or a mark such as `??` for the rest."""
    parts = _parts(folded(text))
    known = [part for part in parts if not _UNKNOWN_PART.fullmatch(part)]
    years = [part for part in known if re.fullmatch(r"(?:19|20)\d\d", part)]
    if not years and any(part.isalpha() and _month(part) for part in known):
        years = [part for part in known if _YEAR.fullmatch(part)]
    if not years or len(parts) > 3 or len(known) > 2:
        return False
    known.remove(years[0])
    return all(map(_month, known))


def _parts(text: str) -> list[str]:
    return [part for part in _PART.findall(text) if part not in ("st", "nd", "rd", "th", "of")]


def _month(part: str) -> int | None:
    if part.isdecimal():
        return int(part) if len(part) <= 2 and 1 <= int(part) <= 12 else None
    named = (n for n, name in enumerate(_MONTHS, 1) if len(part) > 2 and name.startswith(part))
    return next(named, None)


def _reading(y: str, m: str, d: str) -> Parts | None:
    month = _month(m)
    if not (month and _YEAR.fullmatch(y) and re.fullmatch(r"\d\d?", d)) or re.match(r"0\d\d", y):
        return None
    year, day = int(y), int(d)
    days_in_month = calendar.monthrange(year if year > 99 else 2000 + year, month)[1]
    return (year, month, day) if 1 <= day <= days_in_month else None
