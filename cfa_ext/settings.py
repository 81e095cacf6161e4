"""What a user chooses about a training run."""

import json
import math
import re
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from cfa_ext.limits import Limits
from cfa_ext.optics import Optics
from cfa_ext.pattern import Pattern, check_size

LEARN = "learn"
DEFAULT_MINUTES, DEFAULT_SIZE = 3.0, (8, 8)
DEFAULT_DEPTH, MAX_DEPTH = 4, 16
MAX_BATCH = 65536


def parse_noise(text: str) -> tuple[float, float]:
    """`S` or `LO:HI`."""
    try:
        levels = [float(part) for part in text.split(":", 1)]
    except ValueError:
        raise ValueError(
            f"noise is a number such as 0.01 or a range such as 0:0.04, not {text!r}"
        ) from None
    return levels[0], levels[-1]


def parse_size(text: str) -> tuple[int, int]:
    """`ROWSxCOLUMNS`, or one number for a square."""
    if not (sides := re.fullmatch(r"\s*(\d+)\s*(?:[xX\u00d7]\s*(\d+)\s*)?", text)):
        raise ValueError(f"a size is rows by columns, such as 6x6 or 2x4, not {text!r}")
    return int(sides[1]), int(sides[2] or sides[1])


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
    augment: float = 0.0  # its strength, up to 1
    batch: int | None = None
    size: tuple[int, int] = DEFAULT_SIZE  # of a learned tile, as are the limits
    limits: Limits = field(default_factory=Limits)
    optics: Optics = field(default_factory=Optics)
    depth: int = DEFAULT_DEPTH  # the conv decoder's residual blocks

    def __post_init__(self) -> None:
        learn = self.pattern.strip().lower() == LEARN
        known = self.optics.letters
        pattern = LEARN if learn else Pattern.parse(self.pattern, known).spelled(known)
        vars(self).update(pattern=pattern, noise=tuple(self.noise))
        check_noise(*self.noise)
        check_size(self.size)
        if not learn and (self.limits or self.size != DEFAULT_SIZE):
            raise ValueError("a size and limits are for a learned tile: give --pattern learn")
        if self.batch is not None and not 0 < self.batch <= MAX_BATCH:
            raise ValueError(f"a batch holds from 1 to {MAX_BATCH} patches")
        if not 0 <= self.augment <= 1:
            raise ValueError(f"the jitter's strength is from 0 to 1, not {self.augment:g}")
        if not 1 <= self.depth <= MAX_DEPTH:
            raise ValueError(f"the depth is from 1 to {MAX_DEPTH} blocks, not {self.depth}")
        if self.depth != DEFAULT_DEPTH and self.decoder != "conv":
            raise ValueError("a depth is for the conv decoder: give --decoder conv")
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
        return json.loads(json.dumps(asdict(self)))

    def for_tile(self, tile: str | Pattern) -> "Settings":
        """The same, but for a given tile."""
        spelled = tile if isinstance(tile, str) else tile.spelled(self.optics.letters)
        return replace(self, pattern=spelled, size=DEFAULT_SIZE, limits=Limits())

    @property
    def tile(self) -> Pattern | None:
        return None if self.pattern == LEARN else Pattern.parse(self.pattern, self.optics.letters)


def first_difference(saved: dict[str, Any], now: dict[str, Any]) -> str | None:
    """A setting in which a stored run differs. One that it does not name had its default."""
    for name, value in (Settings().stored() | saved).items():
        if name in now and now[name] != value:
            return f"other {name}" + ("" if isinstance(value, dict) else f" ({value})")
    return None
