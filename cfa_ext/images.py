"""Pictures and mosaics as tensors of linear light."""

import functools
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cfa_ext import image_files
from cfa_ext.files import StrPath, write_atomically
from cfa_ext.image_files import LOSSY, SUFFIXES, TIFF
from cfa_ext.pattern import Pattern
from cfa_ext.ranges import check_range

SIGNATURE = "cfa_ext"  # starts the description of each file that a command writes
TILE_NOTE = f"{SIGNATURE} tile "


def read_image(path: StrPath, encoding: str | None = None) -> Tensor:
    """Float32 (C,H,W) in linear light: three channels for colour, one for a mosaic.

    By default an 8-bit colour file is sRGB and is decoded; any other is linear. Alpha is dropped.
    Colour pictures follow their EXIF rotation; a one-channel file never does, as that would
    change a mosaic's tile.
    """
    stored = image_files.decode(Path(path))
    colour = stored.values.shape[2] > 1
    encoding = _resolve(encoding, colour and stored.values.dtype == np.uint8)
    return _to_light(stored.upright() if colour else stored.values, encoding)


def read_scene(path: StrPath, encoding: str | None = None) -> tuple[Tensor, str]:
    """A picture as a scene (3,H,W), grey ones too, and the encoding that it was read in."""
    stored = image_files.decode(Path(path))
    encoding = _resolve(encoding, stored.values.dtype == np.uint8)
    return _to_light(stored.upright(), encoding).expand(3, -1, -1), encoding


def read_mosaic(path: StrPath) -> tuple[Tensor, Pattern | None]:
    """A mosaic (1,H,W), and its tile if the file records one."""
    stored = image_files.decode(Path(path))
    values, note = stored.values, stored.description
    if values.shape[2] > 1 and (values != values[..., :1]).any():  # editors save grey as three
        raise ValueError(f"{path} is a colour picture, not a mosaic; `cfa capture` makes one of it")
    tile = Pattern.parse(note.removeprefix(TILE_NOTE)) if note.startswith(TILE_NOTE) else None
    return _to_light(values[..., :1], "linear"), tile


def write_image(
    path: StrPath, image: Tensor, encoding: str | None = None, pattern: str | Pattern | None = None
) -> None:
    """Write linear light (C,H,W), so that `read_image` gives it back.

    Colour is by default 8-bit sRGB. Mosaics, and colour with `encoding="linear"`, are 16 bits in a
    PNG and float32 in a TIFF. Integers are clipped to [0, 1] and rounded. A mosaic's `pattern` is
    recorded for `cfa reconstruct`.
    """
    write(path, image, encoding, "" if pattern is None else f"{TILE_NOTE}{Pattern.parse(pattern)}")


def write(path: StrPath, image: Tensor, encoding: str | None, description: str = SIGNATURE) -> None:
    image = image.detach().cpu()
    image = image[0] if image.dim() == 4 and len(image) == 1 else image
    if image.dim() != 3 or len(image) not in (1, 3) or not image.numel():
        raise ValueError(f"an image has shape (1, H, W) or (3, H, W), not {tuple(image.shape)}")
    if not image.is_floating_point():
        raise ValueError(f"an image holds floats from 0 to 1, not {image.dtype}")
    planes = image.float().numpy()  # NumPy, because torch's threads may be busy with the next frame
    check_range(float(planes.min()), float(planes.max()), "image")
    encoding = _resolve(encoding, len(planes) == 3)
    suffix = check_suffix(path, encoding)
    levels = (
        to_srgb(planes)
        if encoding == "srgb"
        else planes
        if suffix in TIFF
        else sixteen_bits(planes)
    )
    write_atomically(path, image_files.encode(levels, suffix, description))


def is_signed(path: Path) -> bool:
    """Whether a command wrote it, so that another may replace it."""
    with path.open("rb") as file:
        return SIGNATURE.encode() in file.read(1024)


def check_suffix(path: StrPath, encoding: str) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise ValueError(f"cannot write {path}: the suffix must be one of {', '.join(SUFFIXES)}")
    if suffix in LOSSY and encoding == "linear":
        raise ValueError(f"cannot write {path}: JPEG cannot hold a mosaic or linear light")
    return suffix


def sixteen_bits(light: np.ndarray) -> np.ndarray:
    return np.rint(light.clip(0, 1) * 65535).astype(np.uint16)


def to_srgb(light: np.ndarray) -> np.ndarray:
    return _srgb_levels()[sixteen_bits(light)]


def _resolve(encoding: str | None, srgb_by_default: bool) -> str:
    if encoding not in (None, "srgb", "linear"):
        raise ValueError(f"the encoding must be srgb or linear, not {encoding!r}")
    return encoding or ("srgb" if srgb_by_default else "linear")


def _from_srgb(values: np.ndarray) -> np.ndarray:
    curved = ((np.maximum(values, 0) + 0.055) / 1.055) ** 2.4
    return np.where(values <= 0.04045, values / 12.92, curved)


@functools.cache
def _srgb_levels() -> np.ndarray:
    """The nearest 8-bit sRGB level to each 16-bit linear one."""
    edges = _from_srgb((np.arange(255) + 0.5) / 255)
    return np.searchsorted(edges, np.arange(65536) / 65535).astype(np.uint8)


def _to_light(values: np.ndarray, encoding: str) -> Tensor:
    planes = np.ascontiguousarray(values.transpose(2, 0, 1))
    if planes.dtype.kind == "f":
        light = _from_srgb(planes) if encoding == "srgb" else planes
        return torch.from_numpy(light.astype(np.float32))
    top = np.iinfo(planes.dtype).max
    if encoding == "linear":
        return torch.from_numpy(np.divide(planes, top, dtype=np.float32))
    return torch.from_numpy(_from_srgb(np.arange(top + 1) / top).astype(np.float32)[planes])
