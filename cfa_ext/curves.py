"""A user's filter and target curves: from a CSV file to the scene's channels."""

import csv
import io
import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cfa_ext.files import StrPath, read_text
from cfa_ext.optics import MAX_FILTERS, Optics
from cfa_ext.pattern import FILTERS, Pattern

COLOURS = {"r": 0, "red": 0, "g": 1, "green": 1, "b": 2, "blue": 2}
RGB_BANDS = 650.0, 550.0, 450.0  # an RGB scene is flat within each third of 400 to 700 nm
SPARE_LETTERS = "ADEFHIJKLNOPQSTUVXZ456789YMCBGRW"  # those that suggest a colour come last
SLACK = 0.05  # measured transmittance strays this far outside [0, 1]


def read_optics(
    filters: StrPath | None = None,
    target: StrPath | None = None,
    channels: int = 3,
    bands: str | None = None,
    exposure: float = 1.0,
    full_well: float | None = None,
) -> Optics:
    """Optics for scenes of so many `channels`; the other arguments are `cfa train`'s options."""
    built_in = filters is None or (
        re.fullmatch(r"(?i)[rgbwcmy ]+(:\w+)?", str(filters)) and not Path(filters).is_file()
    )
    if built_in and channels != 3:
        raise ValueError(
            f"the scenes have {channels} bands, so give their filters with --filters FILE.csv "
            "(for separate grey pictures, give a text list of them)"
        )
    own = None if built_in or filters is None else Curves.read(Path(filters))
    wanted = None if target is None else Curves.read(Path(target))
    centres = _band_centres(bands, channels, [curves for curves in (own, wanted) if curves])
    if own:
        names = dict(zip(own.letters(), own.names, strict=True))
        responses = dict(zip(names, map(tuple, own.transmittance(centres) / channels), strict=True))
    else:
        letters = Pattern.parse(f"/{filters or 'RGBW'}").letters
        names, responses = {}, {letter: FILTERS[letter] for letter in letters}
    weights = None if wanted is None else tuple(map(tuple, wanted.weights(centres)))
    return Optics(responses, names, centres, weights, exposure, full_well)


def _band_centres(text: str | None, count: int, given: list["Curves"]) -> tuple[float, ...] | None:
    """None for RGB scenes."""
    if text:
        values = [_number(part) for part in re.split("[:,]", text)]
        centres = (
            np.linspace(values[0], values[1], count) if text.count(":") == 1 else np.array(values)
        )
        steps = np.diff(centres)
        if len(centres) != count or not ((steps > 0).all() or (steps < 0).all()):
            raise ValueError(
                f"the bands are FIRST:LAST in nm, or a list of all {count} in order, not {text!r}"
            )
        return tuple(centres)
    if count == 3:
        return None
    for curves in given:
        if curves.wavelengths is not None and len(curves.wavelengths) == count:
            return tuple(curves.wavelengths)
    if count == 31:  # as in the public collections
        return tuple(np.linspace(400, 700, 31))
    raise ValueError(f"give the wavelengths of the scenes' {count} bands: --bands FIRST:LAST")


@dataclass
class Curves:
    path: Path
    names: list[str]
    wavelengths: np.ndarray | None  # rising; None if the rows are R, G and B
    values: np.ndarray  # (curves, rows)

    @classmethod
    def read(cls, path: Path) -> "Curves":
        header, rows = _table(path)
        names, table = header[1:], {}
        for line, (label, *cells) in rows:
            where, key = f"{path}, line {line}", COLOURS.get(label.lower(), _number(label))
            if label.lower() not in COLOURS and not 100 <= key <= 30_000:
                raise ValueError(f"{where}: {label!r} is not R, G, B or a wavelength in nm")
            if len(cells) != len(names):
                advice = "; decimal commas need semicolons" if len(cells) > len(names) else ""
                raise ValueError(f"{where}: {len(cells)} values under {len(names)} names{advice}")
            if key in table:
                raise ValueError(f"{where}: a second row for {label}")
            table[key] = [
                _number(cell.removesuffix("%")) / (100 if "%" in name + cell else 1)
                for name, cell in zip(names, cells, strict=True)
            ]
            for cell, value in zip(cells, table[key], strict=True):
                if math.isnan(value):
                    raise ValueError(f"{where}: {cell!r} is not a number")
        keys = sorted(table)
        if keys[0] < 3 and keys != [0, 1, 2]:
            raise ValueError(f"{path} needs the three rows R, G and B, or only wavelengths")
        wavelengths = np.array(keys) if keys[0] > 2 else None
        return cls(path, names, wavelengths, np.array([table[key] for key in keys]).T)

    def letters(self) -> list[str]:
        """A name's initial, unless another has it too."""
        if len(self.names) > MAX_FILTERS:
            raise ValueError(f"{self.path} has over the limit of {MAX_FILTERS} filters")
        initials = [name[0].upper() for name in self.names]
        chosen = [
            letter
            if re.fullmatch("[A-Z]", letter) and (len(name) == 1 or initials.count(letter) == 1)
            else ""
            for name, letter in zip(self.names, initials, strict=True)
        ]
        spare = (letter for letter in SPARE_LETTERS if letter not in chosen)
        return [letter or next(spare) for letter in chosen]

    def transmittance(self, centres: tuple[float, ...] | None) -> np.ndarray:
        low, high = self.values.min(), self.values.max()
        if low < -SLACK or high > 1 + SLACK:
            raise ValueError(
                f"{self.path} holds values from {low:g} to {high:g}, but transmittance runs from "
                "0 to 1; for percentages, put % in each column's name"
            )
        return self._resampled(centres).clip(0, 1)

    def weights(self, centres: tuple[float, ...] | None) -> np.ndarray:
        """Scaled so that a white scene gives 1."""
        values = self._resampled(centres)
        return values / values.sum(1, keepdims=True)

    def _resampled(self, centres: tuple[float, ...] | None) -> np.ndarray:
        if self.wavelengths is not None:
            values = self._band_means(self.wavelengths, np.array(centres or RGB_BANDS))
        elif centres:
            raise ValueError(f"{self.path} has the rows R, G and B, but the scenes have bands")
        else:
            values = self.values
        for name, row in zip(self.names, values, strict=True):
            if row.sum() <= 0:
                raise ValueError(f"{self.path}: {name!r} passes none of the scenes' light")
        return values

    def _band_means(self, known: np.ndarray, centres: np.ndarray) -> np.ndarray:
        """Over the samples in each band, so that a narrow peak between two centres is kept."""
        if centres.min() < known[0] - 1e-6 or centres.max() > known[-1] + 1e-6:
            raise ValueError(
                f"{self.path} covers {known[0]:g} to {known[-1]:g} nm, but the scenes' bands run "
                f"from {centres.min():g} to {centres.max():g}"
            )
        grid, order = np.union1d(known.round(6), centres.round(6)), np.sort(centres)
        gaps = np.diff(order)
        edges = np.r_[order[0] - gaps[0] / 2, order[:-1] + gaps / 2, order[-1] + gaps[-1] / 2]
        cells = np.r_[edges[0], (grid[1:] + grid[:-1]) / 2, edges[-1]]
        overlap = np.diff(cells.clip(edges[:-1, None], edges[1:, None]))[
            centres.argsort().argsort()
        ]
        values = np.array([np.interp(grid, known, curve) for curve in self.values])
        return values @ (overlap / overlap.sum(1, keepdims=True)).T


def _number(text: str) -> float:
    """NaN if it is not a finite one."""
    try:
        value = float(text.lower().removesuffix("nm").replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        return math.nan
    return value if math.isfinite(value) else math.nan


def _table(path: Path) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The row of names, and the numbered rows of data. What stands above the names is a title."""
    text = read_text(path, "a CSV file")
    lines = [line for line in text.splitlines() if line.strip() and not line.startswith("#")]
    sample = lines[len(lines) // 2].strip() if lines else ""
    delimiter = next((mark for mark in ";\t" if mark in sample), ",")
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    header: list[str] = []
    rows: list[tuple[int, list[str]]] = []
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if rows or (
                len(cells) > 1 and (cells[0].lower() in COLOURS or math.isfinite(_number(cells[0])))
            ):
                if cells and not cells[0].startswith("#"):
                    rows.append((reader.line_num, cells))
            elif len(cells) > 1:
                header = cells
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num}: {error}") from None
    if not header or not rows:
        raise ValueError(
            f"{path} needs a row of names such as 'wavelength,R,G,B', and under it rows that each "
            "start with a wavelength, or with R, G or B"
        )
    names = [name.casefold() for name in header[1:]]
    if "" in names or len(set(names)) < len(names):
        raise ValueError(f"{path}: each column needs a name of its own, not {header[1:]}")
    return header, rows
