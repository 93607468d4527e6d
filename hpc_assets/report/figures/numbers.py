"""Numbers as a journal prints them."""

MISSING = "\N{EN DASH}"


def number(value: float | None, digits: int = 2) -> str:
    if value is None:
        return MISSING
    text = f"{value:.{digits}f}" if abs(value) < 1000 else f"{value:.1e}"
    return text.replace("-", "\N{MINUS SIGN}")


def count(value: int | None) -> str:
    return MISSING if value is None else f"{value:,}"


def counted(value: int, noun: str) -> str:
    return f"{value:,} {noun}{'' if value == 1 else 's'}"


def p_value(p: float | None) -> str:
    """Enough digits to tell which side of 0.05 it lies."""
    if p is None:
        return MISSING
    return "< 0.001" if p < 0.001 else f"{p:.3f}" if p < 0.1 else f"{p:.2f}"


def with_interval(value: float | None, low: float | None, high: float | None) -> str:
    if value is None:
        return "not estimable"
    if low is None and high is None:
        return number(value)
    return f"{number(value)} ({number(low)} to {number(high)})"
