"""`cfa gehler-shi`: the paper's preprocessing and split of the Gehler-Shi download."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cfa_ext import image_files
from cfa_ext.files import prepare_folder, write_atomically
from cfa_ext.overlap import ahead
from cfa_ext.sources import find_images

CANON_1D, CANON_5D = 86, 482
BLACK_5D = 129


def split_of(number: int) -> str:
    if number % 10 == 0:
        return "test"
    return "val" if number % 10 == number // 10 % 10 else "train"


def prepare(download: Path, out: Path) -> Iterator[Path]:
    """Writes 8-bit linear pictures to `out`'s train, val and test folders, yielding each."""
    paths = sorted(
        (p for p in find_images(download) if p.suffix.lower() == ".png"), key=lambda p: p.name
    )
    from_5d = [p for p in paths if p.name.upper().startswith("IMG_")]
    from_1d = [p for p in paths if p not in from_5d]
    if (len(from_1d), len(from_5d)) != (CANON_1D, CANON_5D):
        raise ValueError(
            f"{download} holds {len(from_5d)} IMG_*.png files (Canon 5D) and {len(from_1d)} other "
            f"PNG files (Canon 1D); the paper's split needs {CANON_5D} and {CANON_1D}"
        )
    for split in "train", "val", "test":
        prepare_folder(out / split)

    def convert(numbered: tuple[int, Path]) -> Path:
        number, path = numbered
        stored = image_files.decode(path).values
        if stored.dtype != np.uint16 or stored.shape[2] != 3:
            raise ValueError(f"{path} is not one of the download's 16-bit colour pictures")
        light = np.maximum(stored.astype(np.float32) - BLACK_5D * (number > CANON_1D), 0)
        levels = np.rint(light * (255 / max(light.max(), 1))).astype(np.uint8)
        target = out / split_of(number) / f"{number:04}.png"
        write_atomically(target, image_files.encode(levels.transpose(2, 0, 1), ".png"))
        return target

    return (future.result() for future in ahead(convert, enumerate(from_1d + from_5d, 1)))
