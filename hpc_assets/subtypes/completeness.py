"""When a tile's integrated gradients are exact enough. The report asks too, without torch."""

POINTS = (16, 64, 256)
"""The path is sampled ever more finely, until the attribution `is_complete`."""
TOLERANCE = 0.05


def is_complete(attributed: float, change: float) -> bool:
    """The exact integrals add up to the change in log-odds."""
    return abs(attributed - change) <= TOLERANCE * max(abs(change), 1)
