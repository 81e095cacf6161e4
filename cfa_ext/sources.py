"""Finds a user's pictures in folders and lists."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from cfa_ext.files import StrPath, read_text

TIFF, LOSSY, NUMPY = (".tif", ".tiff"), (".jpg", ".jpeg"), ".npy"
SUFFIXES = (".png", *TIFF, *LOSSY, NUMPY)
LEAST_BANDS = 4
MOST_MISSING = 1000  # a file with more bad lines is no list, and is refused at once


def find_images(
    source: StrPath,
    cubes: bool = False,
    suffixes: Sequence[str] = SUFFIXES,
    keep_missing: bool = False,
) -> list[Path]:
    """The pictures of a folder and its subfolders, of a text list, or the one named.

    With `cubes`, a folder of bands counts as one picture. With `keep_missing`, a list that names
    some picture may also name files that are not there.
    """
    path = Path(source)
    if path.is_dir():
        found = sorted(_walk(path, set(), cubes, suffixes))
    elif not path.exists():
        raise FileNotFoundError(f"there is no file or folder {path}")
    else:
        found = [path] if path.suffix.lower() in suffixes else _read_list(path, cubes, keep_missing)
    if not found:
        raise ValueError(f"{path} holds no pictures ({', '.join(SUFFIXES)})")
    return found


def band_files(folder: Path) -> list[Path]:
    """Grey PNGs of one size that differ only in a number, in its order; empty if there are none."""
    families: dict[tuple[str, str], list[tuple[int, Path]]] = defaultdict(list)
    for path in folder.iterdir():
        if name := re.fullmatch(r"(?i)((?:[^.].*?)??)(\d+)(\D*)\.png", path.name):
            families[name[1], name[3]].append((int(name[2]), path))
    largest: list[tuple[int, Path]] = max(families.values(), key=len, default=[])
    files = [path for _, path in sorted(largest)]
    sizes = set()
    for path in files:
        with suppress(OSError, Image.DecompressionBombError), Image.open(path) as picture:
            if len(picture.getbands()) > 1 or picture.mode == "P":
                return []
            sizes.add(picture.size)  # a damaged band is named when it is read
    return files if len(files) >= LEAST_BANDS and len(sizes) == 1 else []


def check_numbering(folder: Path, files: Sequence[Path]) -> None:
    """Bands that are counted must have no gap, or every later wavelength would be wrong."""
    numbers = [int(re.findall(r"\d+", path.stem)[-1]) for path in files]
    steps = np.diff(numbers)
    if steps.min() == 1 < steps.max():
        raise ValueError(f"cannot read {folder}: it lacks band {numbers[steps.argmax()] + 1}")


def _walk(folder: Path, seen: set[Path], cubes: bool, suffixes: Sequence[str]) -> Iterator[Path]:
    """Follows links to folders, once each, and passes over hidden names."""
    seen.add(folder.resolve())
    is_cube = cubes and bool(band_files(folder))
    if is_cube:
        yield folder
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith("."):
            continue
        if entry.is_dir() and entry.resolve() not in seen:
            yield from _walk(entry, seen, cubes, suffixes)
        elif not is_cube and entry.suffix.lower() in suffixes and not _is_stray(entry):
            yield entry


def _is_stray(path: Path) -> bool:
    """Labels and statistics often lie beside pictures."""
    if path.suffix.lower() == NUMPY and path.is_file():
        with suppress(ValueError, EOFError):  # a damaged one is named when it is read
            shape = np.lib.format.open_memmap(path, "r").shape
            return len(shape) != 3 and (len(shape) != 2 or min(shape) < 16)
    return not path.is_file()


def _read_list(path: Path, cubes: bool, keep_missing: bool) -> list[Path]:
    text = read_text(path, f"a picture ({', '.join(SUFFIXES)}), nor a list")
    lines = [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1)]
    lines = [(number, line) for number, line in lines if line.strip(",;") and line[0] != "#"]
    found, missing = [], []
    for number, line in lines:
        # A spreadsheet adds quotes and separators. A name is relative to the list, or else to
        # where the command runs.
        names = line, line.rstrip(",;").strip('"').replace('""', '"')
        places = (place / name for name in names for place in (path.parent, Path()))
        file = next((f for f in places if _is_picture(f, cubes)), None)
        is_title = number == lines[0][0] and len(lines) > 1 and not re.search(r"[./\\]\w", line)
        if file:
            found.append(file)
        elif not is_title:
            found.append(path.parent / names[1][:200])
            missing.append(f"{path}, line {number}: there is no file {names[1][:200]!r}")
            if len(missing) > (MOST_MISSING if keep_missing else 0):
                raise FileNotFoundError(missing[0])
    if missing and len(missing) == len(found):
        raise FileNotFoundError(missing[0])
    return found


def _is_picture(path: Path, cubes: bool) -> bool:
    with suppress(OSError):  # such as a line too long to be a name
        return path.is_file() or (cubes and path.is_dir() and bool(band_files(path)))
    return False
