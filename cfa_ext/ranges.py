"""Tells values that noise has pushed past [0, 1] from values on another scale."""

import math

LOWEST, HIGHEST = -1.0, 4.0


def check_range(
    low: float, high: float, what: str, lowest: float = LOWEST, highest: float = HIGHEST
) -> None:
    if not math.isfinite(low + high):
        raise ValueError(f"{what} holds {'NaN' if math.isnan(low) else 'Inf'}")
    if low < lowest or high > highest:
        raise ValueError(f"{what} holds values from {low:g} to {high:g}; scale them to 0..1")
