"""What a user chooses about a training run."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from cfa_ext.pattern import Pattern

LEARN = "learn"
DEFAULT_MINUTES = 3.0


def parse_noise(text: str) -> tuple[float, float]:
    """`S` or `LO:HI`."""
    try:
        levels = [float(part) for part in text.split(":", 1)]
    except ValueError:
        raise ValueError(
            f"noise is a number such as 0.01 or a range such as 0:0.04, not {text!r}"
        ) from None
    return levels[0], levels[-1]


def check_noise(low: float, high: float) -> None:
    if not 0 <= low <= high <= 1:
        given = f"{low:g}" if low == high or math.isnan(low) else f"{low:g}:{high:g}"
        raise ValueError(
            f"noise is a share of full scale, from 0 to 1 and low to high, not {given}"
        )


@dataclass(frozen=True)
class Settings:
    """With neither `minutes` nor `steps`, the recipe's own budget applies."""

    pattern: str = LEARN
    decoder: str = "paper"
    recipe: str = "fast"
    noise: tuple[float, float] = (0.01, 0.01)
    minutes: float | None = None
    steps: int | None = None
    seed: int = 0
    encoding: str | None = None
    augment: bool = False

    def __post_init__(self) -> None:
        learn = self.pattern.strip().lower() == LEARN
        object.__setattr__(self, "pattern", LEARN if learn else str(Pattern.parse(self.pattern)))
        object.__setattr__(self, "noise", tuple(self.noise))
        check_noise(*self.noise)
        if self.minutes is not None and self.steps is not None:
            raise ValueError("give minutes or steps, not both")
        for name, value in ("minutes", self.minutes), ("steps", self.steps):
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be above zero")
        if not 0 <= self.seed < 2**32:
            raise ValueError("the seed must be from 0 to 2^32 - 1")
        if self.recipe == "paper" and self.decoder != "paper":
            raise ValueError("the paper's recipe trains only the paper's decoder")

    def stored(self) -> dict[str, Any]:
        """As a model or checkpoint holds them, so that the two compare equal."""
        return {**asdict(self), "noise": list(self.noise)}

    @property
    def tile(self) -> Pattern | None:
        return None if self.pattern == LEARN else Pattern.parse(self.pattern)
