"""A pattern: the tile of filters that repeats across the sensor."""

import itertools
import re
from dataclasses import dataclass

MAX_SIDE = 16

# Each filter's response to the scene's R, G and B. Thirds, so that white stays within [0, 1].
FILTERS = {
    "R": (1 / 3, 0.0, 0.0),
    "G": (0.0, 1 / 3, 0.0),
    "B": (0.0, 0.0, 1 / 3),
    "W": (1 / 3, 1 / 3, 1 / 3),
}

NAMES = {
    "bayer": "GB/RG",
    "rggb": "RG/GB",
    "grbg": "GR/BG",
    "gbrg": "GB/RG",
    "bggr": "BG/GR",
    "cfz": "GBWW/RGWW/WWWW/WWWW",
    "chakrabarti": "3133033303333303132232330233131233333103303133100323133331333322",
}


@dataclass(frozen=True)
class Pattern:
    """Rows of filter letters.

    >>> Pattern.parse("rggb")
    Pattern(rows=('RG', 'GB'))
    """

    rows: tuple[str, ...]

    @classmethod
    def parse(cls, tile: "str | Pattern") -> "Pattern":
        """A name, rows of letters such as `GB/RG`, or the 64 digits of the paper's code."""
        if isinstance(tile, Pattern):
            return tile
        name = "".join(tile.split()).lower()
        if name in NAMES:
            tile = name = NAMES[name]
        if re.fullmatch("[0-3]{64}", name):
            tile = "/".join(re.findall(".{8}", name.translate(str.maketrans("0123", "RGBW"))))
        tile = tile if "/" in tile else "/".join(filter(str.strip, tile.splitlines()))
        words = tile.upper().split()
        # Without slashes, spaces part rows ("GB RG") unless they part single letters ("R G B").
        spaced_rows = "/" not in tile and any(len(word) > 1 for word in words)
        rows = tuple(words if spaced_rows else "".join(words).strip("/").split("/"))
        if not all(rows) or set("".join(rows)) - set(FILTERS):
            raise ValueError(
                f"cannot read the tile {tile!r}: give rows of the letters {', '.join(FILTERS)}, "
                f"such as GB/RG, or one of {', '.join(NAMES)}"
            )
        if len(set(map(len, rows))) > 1:
            raise ValueError(f"the rows of the tile {tile!r} differ in length")
        if len(rows) == 1 and len(rows[0]) == 4 and "/" not in tile:
            row = rows[0]
            raise ValueError(
                f"{row} is ambiguous: write {row[:2]}/{row[2:]} for 2x2, or {row}/ for one row"
            )
        if max(len(rows), len(rows[0])) > MAX_SIDE:
            raise ValueError(f"a tile's sides can be at most {MAX_SIDE}")
        return cls(rows)

    def __str__(self) -> str:
        text = "/".join(self.rows)
        return text + "/" if self.period == (1, 4) else text

    @property
    def period(self) -> tuple[int, int]:
        return len(self.rows), len(self.rows[0])

    @property
    def letters(self) -> str:
        """The filters in use."""
        return "".join(letter for letter in FILTERS if letter in str(self))

    def shift_to(self, other: "Pattern") -> tuple[int, int]:
        """The site of this tile at which a mosaic that starts with `other` starts."""
        shift = self._find(other)
        if shift is None:
            raise ValueError(f"the tile {other} is no shift of the model's tile {self}")
        return shift

    def is_shift_of(self, other: "Pattern") -> bool:
        return other._find(self) is not None

    def _find(self, other: "Pattern") -> tuple[int, int] | None:
        (height, width), (other_height, other_width) = self.period, other.period
        for top, left in itertools.product(range(height), range(width)):
            if all(
                self.rows[(top + y) % height][(left + x) % width]
                == other.rows[y % other_height][x % other_width]
                for y in range(height + other_height)  # enough to tie two periods together
                for x in range(width + other_width)
            ):
                return top, left
        return None
