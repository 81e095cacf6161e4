"""Pictures and mosaics as tensors of linear light."""

import functools
import re
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cfa_ext import image_files
from cfa_ext.files import StrPath, write_atomically
from cfa_ext.optics import MAX_CHANNELS
from cfa_ext.pattern import Pattern
from cfa_ext.ranges import check_range
from cfa_ext.sources import LOSSY, NUMPY, SUFFIXES, TIFF

SIGNATURE = "cfa_ext"  # starts the description of each file that a command writes
NOTE = re.compile(
    rf"{SIGNATURE}(?: tile ([A-Z\d/]+))?(?: filters (\w{{8}}))?(?: source (\w{{8}}))?"
)
FLOATS = *TIFF, NUMPY


class Origin(NamedTuple):
    """What a file records: a mosaic's tile, and digests of its filters and its input's path."""

    tile: Pattern | None = None
    filters: str | None = None
    source: str | None = None

    def note(self) -> str:
        return SIGNATURE + "".join(f" {k} {v}" for k, v in self._asdict().items() if v)

    @classmethod
    def parse(cls, note: str) -> "Origin":
        tile, filters, source = parts.groups() if (parts := NOTE.match(note)) else [None] * 3
        return cls(Pattern.parse(tile, known=tile) if tile else None, filters, source)


def read_image(path: StrPath, encoding: str | None = None) -> Tensor:
    """Float32 (C,H,W) in linear light: three channels for colour, one for a mosaic, or the bands.

    By default an 8-bit colour file is sRGB and is decoded; any other is linear. Alpha is dropped.
    Colour pictures follow their EXIF rotation; a one-channel file never does, as that would
    change a mosaic's tile.
    """
    stored = _decode(path)
    channels = stored.values.shape[2]
    encoding = _resolve(encoding, channels == 3 and stored.values.dtype == np.uint8)
    return _to_light(stored.upright() if channels > 1 else stored.values, encoding)


def read_scene(
    path: StrPath, encoding: str | None = None, channels: int | None = None
) -> tuple[Tensor, str]:
    """A picture as a scene, where grey has three channels, and the encoding taken."""
    stored = _decode(path)
    if stored.values.shape[2] == 1 and (tile := Origin.parse(stored.description).tile):
        raise ValueError(f"{path} is a mosaic of {tile}, not a scene")
    found = stored.values.shape[2] if stored.values.shape[2] > 1 else 3
    if channels and found != channels:
        raise ValueError(f"{path} has {found} channels, and the filters are for {channels}")
    encoding = _resolve(encoding, found == 3 and stored.values.dtype == np.uint8)
    return _to_light(stored.upright(), encoding).expand(found, -1, -1), encoding


def describe_encodings(counts: Counter[str]) -> str:
    names = {"srgb": "sRGB", "linear": "linear"}
    return " and ".join(f"{count} read as {names[name]}" for name, count in sorted(counts.items()))


def read_mosaic(path: StrPath) -> tuple[Tensor, Origin]:
    stored = _decode(path)
    values = stored.values
    if values.shape[2] > 1 and (values != values[..., :1]).any():  # editors save grey as three
        raise ValueError(f"{path} is a colour picture, not a mosaic; `cfa capture` makes one of it")
    return _to_light(values[..., :1], "linear"), Origin.parse(stored.description)


def read_pattern(path: StrPath) -> Pattern | None:
    """The tile that a mosaic's file records, for `Camera.reconstruct`."""
    return read_mosaic(path)[1].tile


def write_image(
    path: StrPath, image: Tensor, encoding: str | None = None, pattern: str | Pattern | None = None
) -> None:
    """Write linear light (C,H,W), so that `read_image` gives it back.

    Colour is by default 8-bit sRGB. Anything else, and colour with `encoding="linear"`, is 16 bits
    in a PNG, and float32 in a TIFF or `.npy`. Integers are clipped to [0, 1] and rounded. A
    mosaic's `pattern` is recorded for `cfa reconstruct`.
    """
    image = image.detach().cpu()
    image = image[0] if image.dim() == 4 and len(image) == 1 else image
    channels_last = image.dim() == 3 and image.shape[2] == 3 < len(image)
    if image.dim() != 3 or not image.numel() or len(image) > MAX_CHANNELS or channels_last:
        raise ValueError(f"an image has shape (C, H, W), not {tuple(image.shape)}")
    if not image.is_floating_point():
        raise ValueError(f"an image holds floats from 0 to 1, not {image.dtype}")
    check_range(image.min().item(), image.max().item(), "the image")
    write(path, image, encoding, "" if pattern is None else Origin(Pattern.parse(pattern)).note())


def write(path: StrPath, image: Tensor, encoding: str | None, description: str) -> None:
    planes = image.float().numpy()  # NumPy, because torch's threads may be busy with the next frame
    encoding = _resolve(encoding, default_encoding(path, len(planes)) == "srgb")
    suffix = check_suffix(path, encoding, len(planes))
    if encoding == "srgb":
        planes = to_srgb(planes)
    elif suffix not in FLOATS:
        planes = sixteen_bits(planes)
    write_atomically(path, image_files.encode(planes, suffix, description))


def default_encoding(path: StrPath, channels: int) -> str:
    """For writing."""
    return "srgb" if channels == 3 and Path(path).suffix.lower() != NUMPY else "linear"


def signature(path: Path) -> Origin | None:
    """If a command wrote the file. Decodes no pixels."""
    with path.open("rb") as file:
        if path.suffix.lower() == NUMPY:
            file.seek(max(0, path.stat().st_size - 1024))
        found = NOTE.search(file.read(1024).decode("ascii", "replace"))
    return Origin.parse(found[0]) if found else None


def check_suffix(path: StrPath, encoding: str, channels: int) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise ValueError(f"cannot write {path}: the suffix must be one of {', '.join(SUFFIXES)}")
    if suffix in LOSSY and encoding == "linear":
        raise ValueError(f"cannot write {path}: JPEG cannot hold a mosaic or linear light")
    if suffix not in FLOATS and channels not in (1, 3):
        raise ValueError(
            f"cannot write {path}: it takes shape (1, H, W) or (3, H, W), and {channels} channels "
            "need a .tif or .npy"
        )
    return suffix


def sixteen_bits(light: np.ndarray) -> np.ndarray:
    return _by_strips(light, np.uint16, lambda levels: levels)


def to_srgb(light: np.ndarray) -> np.ndarray:
    return _by_strips(light, np.uint8, _srgb_levels().take)


def _decode(path: StrPath) -> image_files.Stored:
    stored = image_files.decode(Path(path))
    foreign = stored.values.dtype == np.uint16 and not NOTE.match(stored.description)
    if foreign and 255 < (top := stored.values.max()) < 4096:
        warnings.warn(
            f"{path} reaches only {top} of 65535: if it holds 10 or 12 bits, scale it to 16",
            stacklevel=3,
        )
    return stored


def _by_strips(light: np.ndarray, dtype: type, convert: Callable[[Any], Any]) -> np.ndarray:
    """Rounds (C,H,W) to 16 bits and converts it, in strips that stay in the cache."""
    out: np.ndarray = np.empty(light.shape, dtype)
    rows = 1 + 100_000 // (len(light) * light.shape[2])
    for y in range(0, light.shape[1], rows):
        strip = light[:, y : y + rows].clip(0, 1) * 65535
        out[:, y : y + rows] = convert(np.rint(strip, out=strip).astype(np.uint16))
    return out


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
