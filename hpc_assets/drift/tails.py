"""How rare a value is among the training slides', also beyond the greatest of them."""

import numpy as np

from hpc_assets.drift.sample import Floats

_MOST_MEDIANS = 8
_LEAST_P = 1e-300


def upper_p(value: float, ascending: Floats) -> float:
    """The chance that a further training slide would have a value this high.

    Among 60 slides, no rank is rarer than 1 in 61. So the highest values are taken to fall off
    exponentially, and the formula allows for the rate being estimated from so few.
    """
    count = len(ascending)
    in_tail = int(np.ceil(min(count / 4, 2 * np.sqrt(count))))
    start = ascending[-in_tail - 1]
    excesses = ascending[-in_tail:] - start
    if value <= start or not excesses.any():
        below, up_to = (np.searchsorted(ascending, value, side) for side in ("left", "right"))
        return float((count - (below + up_to) / 2 + 0.5) / (count + 1))
    # One ruined training slide must not hide every later one.
    total = np.minimum(excesses, _MOST_MEDIANS * np.median(excesses[excesses > 0])).sum()
    beyond = (1 + (value - start) / total) ** -in_tail
    return max(float((in_tail + 1) / (count + 1) * beyond), _LEAST_P)
