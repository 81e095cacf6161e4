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
    "C": (0.0, 1 / 3, 1 / 3),
    "M": (1 / 3, 0.0, 1 / 3),
    "Y": (1 / 3, 1 / 3, 0.0),
}

NAMES = {
    "bayer": "GB/RG",
    "rggb": "RG/GB",
    "grbg": "GR/BG",
    "gbrg": "GB/RG",
    "bggr": "BG/GR",
    "cfz": "GBWW/RGWW/WWWW/WWWW",
    "chakrabarti": "3133033303333303132232330233131233333103303133100323133331333322",
    "quad": "RRGG/RRGG/GGBB/GGBB",
    "nona": "RRRGGG/RRRGGG/RRRGGG/GGGBBB/GGGBBB/GGGBBB",
    "xtrans": "GGRGGB/GGBGGR/BRGRBG/GGBGGR/GGRGGB/RBGBRG",
    "kodak-rgbw": "WBWG/BWGW/WGWR/GWRW",
    "rccb": "RW/WB",
    "rccc": "RW/WW",
    "ryyb": "RY/YB",
    "ryycy": "RY/YC",
    "cygm": "GM/YC",
}
MEANINGS_OF_C = {"CYAN": "C", "CLEAR": "W"}


def check_size(size: tuple[int, int]) -> None:
    if not all(1 <= side <= MAX_SIDE for side in size):
        raise ValueError(f"a tile's sides must be at least 1 and at most {MAX_SIDE}")


@dataclass(frozen=True)
class Pattern:
    """Rows of filter letters.

    >>> Pattern.parse("rggb")
    Pattern(rows=('RG', 'GB'))
    """

    rows: tuple[str, ...]

    @classmethod
    def parse(cls, tile: "str | Pattern", known: str = "") -> "Pattern":
        """A name, rows of letters such as `GB/RG`, or the 64 digits of the paper's code.

        `known` are letters whose meaning is settled, such as those of a user's filters.
        """
        if isinstance(tile, Pattern):
            return tile
        text, _, meaning = tile.upper().partition(":")
        rows, meaning = _rows(text), meaning.strip()
        used, letters = set("".join(rows)), dict.fromkeys([*FILTERS, *known])
        if not all(rows) or used - set(letters) or (meaning and meaning not in MEANINGS_OF_C):
            raise ValueError(
                f"cannot read the tile {tile!r}: give rows of the letters {', '.join(letters)}, "
                f"such as GB/RG, or one of {', '.join(NAMES)}"
            )
        if (name := "".join(text.split())) in ("RCCB", "RCCC") and "C" in known:
            raise ValueError(
                f"{name} is ambiguous beside a filter C: write RC/{name[2:]} for that filter, "
                f"or {'/'.join(rows)} for none"
            )
        if len(set(map(len, rows))) > 1:
            raise ValueError(f"the rows of the tile {tile!r} differ in length")
        if len(rows) == 1 and len(rows[0]) == 4 and "/" not in text:
            row = rows[0]
            raise ValueError(
                f"{row} is ambiguous: write {row[:2]}/{row[2:]} for 2x2, or {row}/ for one row"
            )
        check_size((len(rows), len(rows[0])))
        pattern = cls(tuple(row.replace("C", MEANINGS_OF_C.get(meaning, "C")) for row in rows))
        if not meaning and pattern.spelled(known) != str(pattern):
            raise ValueError(
                f"C in {pattern} could be cyan or clear: write {pattern}:cyan, or "
                f"{str(pattern).replace('C', 'W')} for clear"
            )
        return pattern

    def spelled(self, known: str = "") -> str:
        """As it must be typed. Only beside M or Y, or beside W for clear, is C plainly cyan."""
        doubt = "C" in self.letters and "C" not in known and not set(self.letters) & set("MYW")
        return f"{self}:cyan" if doubt else str(self)

    def __str__(self) -> str:
        text = "/".join(self.rows)
        return text + "/" if self.period == (1, 4) or text.lower() in NAMES else text

    @property
    def period(self) -> tuple[int, int]:
        return len(self.rows), len(self.rows[0])

    @property
    def letters(self) -> str:
        """The filters in use."""
        used = "".join(self.rows)
        return "".join(letter for letter in dict.fromkeys([*FILTERS, *used]) if letter in used)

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


def _rows(text: str) -> tuple[str, ...]:
    squeezed = "".join(text.split())
    names = {name.replace("-", ""): rows for name, rows in NAMES.items()}
    if named := names.get(re.sub("[-_]", "", squeezed.lower())):
        text = squeezed = named
    if re.fullmatch("[0-3]{64}", squeezed):
        return tuple(re.findall(".{8}", squeezed.translate(str.maketrans("0123", "RGBW"))))
    text = text if "/" in text else "/".join(filter(str.strip, text.splitlines()))
    words = text.split()
    # Without slashes, spaces part rows ("GB RG") unless they part single letters ("R G B").
    spaced_rows = "/" not in text and any(len(word) > 1 for word in words)
    return tuple(words if spaced_rows else "".join(words).strip("/").split("/"))
