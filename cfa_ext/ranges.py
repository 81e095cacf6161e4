"""Tells values that noise has pushed past [0, 1] from values on another scale."""

import math

LOWEST, HIGHEST = -1.0, 4.0


def check_range(low: float, high: float, what: str, highest: float = HIGHEST) -> None:
    if not math.isfinite(low + high):
        raise ValueError(f"the {what} holds {'NaN' if math.isnan(low) else 'Inf'}")
    if low < LOWEST or high > max(HIGHEST, highest):
        raise ValueError(f"the {what}'s values run from {low:g} to {high:g}; scale them to 0..1")
