"""Optics: how a scene becomes the light that pixels read, and what is wanted back from them."""

import math
from dataclasses import dataclass, field, fields, replace
from typing import Any

from cfa_ext.pattern import FILTERS, Pattern

MAX_CHANNELS, MAX_FILTERS = 256, 32


@dataclass(frozen=True)
class Optics:
    """The default is the paper's: ideal R, G, B and W on RGB scenes. `read_optics` makes others."""

    # By letter, the response to each scene channel: its transmittance over the number of channels.
    filters: dict[str, tuple[float, ...]] = field(
        default_factory=lambda: {letter: FILTERS[letter] for letter in "RGBW"}
    )
    names: dict[str, str] = field(default_factory=dict)  # of a user's own filters
    bands: tuple[float, ...] | None = None  # the channels' wavelengths in nm, if they are not RGB
    target: tuple[tuple[float, ...], ...] | None = None  # each output's weights; None is the scene
    exposure: float = 1.0
    full_well: float | None = None  # electrons at full scale; None is no shot noise

    def __post_init__(self) -> None:
        def floats(row: Any) -> tuple[float, ...]:
            return tuple(map(float, row))

        vars(self).update(  # from a file they come as lists
            filters={letter: floats(row) for letter, row in self.filters.items()},
            names={letter: str(name) for letter, name in self.names.items()},
            bands=self.bands and floats(self.bands),
            target=self.target and tuple(map(floats, self.target)),
        )
        rows = *self.filters.values(), *(self.target or ())
        if not 0 < len(self.filters) <= MAX_FILTERS:
            raise ValueError(f"there must be 1 to {MAX_FILTERS} filters, not {len(self.filters)}")
        if not (0 < self.channels <= MAX_CHANNELS and self.outputs <= MAX_CHANNELS):
            raise ValueError(f"a scene and a target can each have 1 to {MAX_CHANNELS} channels")
        if any(len(row) != self.channels or not math.isfinite(sum(row)) for row in rows):
            raise ValueError("each filter and target needs one finite value per scene channel")
        if not 1e-3 <= self.exposure <= 1e3:
            raise ValueError(f"the exposure must be from 0.001 to 1000, not {self.exposure:g}")
        if self.full_well is not None and not 1 <= self.full_well < math.inf:
            raise ValueError(f"the full well must be 1 electron or more, not {self.full_well:g}")

    @classmethod
    def from_header(cls, header: dict[str, Any]) -> "Optics":
        """Format 1 has only `filters`; the other fields' defaults are what it meant."""
        return cls(**{f.name: header[f.name] for f in fields(cls) if f.name in header})

    @property
    def letters(self) -> str:
        return "".join(self.filters)

    @property
    def channels(self) -> int:
        return len(next(iter(self.filters.values())))

    @property
    def outputs(self) -> int:
        return len(self.target) if self.target else self.channels

    @property
    def shot(self) -> float:
        """The shot noise's variance for each unit of light."""
        return 1 / self.full_well if self.full_well else 0.0

    @property
    def is_ideal(self) -> bool:
        """Whether a tile's letters say all that there is to say."""
        return not (self.names or self.bands or self.target or self.shot) and self.exposure == 1

    def for_tile(self, tile: Pattern) -> "Optics":
        """With the tile's filters alone. W, which is no filter, joins any set."""
        unfiltered = {"W": (1 / self.channels,) * self.channels}
        known = (unfiltered if self.names or self.channels != 3 else FILTERS) | self.filters
        if missing := [letter for letter in tile.letters if letter not in known]:
            raise ValueError(f"the tile {tile} has {missing[0]}; the filters are {self.legend()}")
        names = {letter: name for letter, name in self.names.items() if letter in tile.letters}
        return replace(self, filters={key: known[key] for key in tile.letters}, names=names)

    def legend(self) -> str:
        named = ((letter, self.names.get(letter, letter)) for letter in self.filters)
        return ", ".join(key if name == key else f"{key} ({name})" for key, name in named)

    def describe(self) -> str:
        parts = [f"Filters {self.legend()}"]
        if self.bands:
            parts.append(f"{self.channels} bands from {self.bands[0]:g} to {self.bands[-1]:g} nm")
        if self.target:
            parts.append(f"the target is the scene's projection on {self.outputs} curves")
        parts.append(f"exposure {self.exposure:g}")
        parts.append(f"full well {self.full_well:g} electrons" if self.shot else "no shot noise")
        return "; ".join(parts) + "."
