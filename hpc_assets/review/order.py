"""Moving through a list of clusters."""

from collections.abc import Container


def neighbours(order: list[int], number: int) -> tuple[int, int]:
    at = order.index(number)
    return order[at - 1], order[(at + 1) % len(order)]


def next_open(order: list[int], number: int, done: Container[int]) -> int | None:
    """The first after this one that has no answer, going round to the start."""
    at = order.index(number) if number in order else 0
    return next((each for each in order[at:] + order[:at] if each not in done), None)
