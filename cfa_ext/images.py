"""Image files to linear-light tensors and back."""

import functools
import io
from pathlib import Path

import cv2
import numpy as np
import tifffile
import torch
from PIL import ExifTags, Image
from torch import Tensor

from cfa_ext.files import StrPath, write_atomically

TIFF, LOSSY = (".tif", ".tiff"), (".jpg", ".jpeg")
SUFFIXES = (".png", *TIFF, *LOSSY)
ENCODINGS = ("srgb", "linear")


def read_image(path: StrPath, encoding: str | None = None) -> Tensor:
    """Float32 (C,H,W) in linear light: three channels for colour, one for a mosaic.

    By default an 8-bit colour file is sRGB and is decoded; any other is linear. Alpha is dropped.
    Colour pictures follow their EXIF rotation; a one-channel file never does, as that would
    change a mosaic's tile.
    """
    stored, orientation = decode(Path(path))
    colour = stored.shape[2] > 1
    encoding = _resolve(encoding, colour and stored.dtype == np.uint8)
    return _to_light(_upright(stored, orientation) if colour else stored, encoding)


def read_scene(path: StrPath, encoding: str | None = None) -> tuple[Tensor, str]:
    """A picture as a scene (3,H,W), grey ones too, and the encoding that it was read in."""
    stored, orientation = decode(Path(path))
    encoding = _resolve(encoding, stored.dtype == np.uint8)
    return _to_light(_upright(stored, orientation), encoding).expand(3, -1, -1), encoding


def read_mosaic(path: StrPath) -> Tensor:
    """A mosaic (1,H,W). Three equal channels count as one, as some editors save grey that way."""
    stored, _ = decode(Path(path))
    if stored.shape[2] > 1 and (stored != stored[..., :1]).any():
        raise ValueError(f"{path} is a colour picture, not a mosaic; `cfa capture` makes one of it")
    return _to_light(stored[..., :1], "linear")


def write_image(path: StrPath, image: Tensor, encoding: str | None = None) -> None:
    """Write linear light (C,H,W), so that `read_image` gives it back.

    Colour is by default 8-bit sRGB. Mosaics, and colour with `encoding="linear"`, are 16 bits in a
    PNG and float32 in a TIFF. Integers are clipped to [0, 1] and rounded.
    """
    image = image.detach().cpu()
    image = image[0] if image.dim() == 4 and len(image) == 1 else image
    if image.dim() != 3 or len(image) not in (1, 3) or not image.numel():
        raise ValueError(f"an image has shape (1, H, W) or (3, H, W), not {tuple(image.shape)}")
    if not image.is_floating_point() or not image.sum(dtype=torch.float32).isfinite():
        raise ValueError("an image holds floats from 0 to 1, without NaN or Inf")
    encoding = _resolve(encoding, len(image) == 3)
    write_atomically(path, encode(image.float(), check_suffix(path, encoding), encoding))


def check_suffix(path: StrPath, encoding: str) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise ValueError(f"cannot write {path}: the suffix must be one of {', '.join(SUFFIXES)}")
    if suffix in LOSSY and encoding == "linear":
        raise ValueError(f"cannot write {path}: JPEG cannot hold a mosaic or linear light")
    return suffix


def encode(image: Tensor, suffix: str, encoding: str) -> memoryview:
    """The bytes of an image file."""
    planes = image.numpy()
    if encoding == "srgb":
        planes = _srgb_levels()[sixteen_bits(planes)]
    elif suffix not in TIFF:
        planes = sixteen_bits(planes)
    if suffix not in TIFF:
        return cv2.imencode(suffix, cv2.merge(list(planes[::-1])))[1].data
    file = io.BytesIO()
    colour = len(planes) == 3
    tifffile.imwrite(
        file,
        planes.transpose(1, 2, 0) if colour else planes[0],
        photometric="rgb" if colour else "minisblack",
    )
    return file.getbuffer()


def _resolve(encoding: str | None, srgb_by_default: bool) -> str:
    if encoding is not None and encoding not in ENCODINGS:
        raise ValueError(f"the encoding must be srgb or linear, not {encoding!r}")
    return encoding or ("srgb" if srgb_by_default else "linear")


def decode(path: Path) -> tuple[np.ndarray, int]:
    """The stored values as (H, W, 1 or 3), and the EXIF orientation."""
    content = path.read_bytes()
    try:
        if path.suffix.lower() in TIFF:  # OpenCV misreads planar 16-bit files
            with tifffile.TiffFile(io.BytesIO(content)) as tiff:
                page = tiff.pages.first
                stored = page.asarray()
                stored = np.moveaxis(stored, 0, -1) if page.axes[0] == "S" else stored
                orientation = page.tags.valueof("Orientation", 1)
        else:
            stored, kinds, blobs = cv2.imdecodeWithMetadata(
                np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED
            )
            if stored is None:
                raise ValueError("it is damaged, or not an image")
            stored = stored[..., 2::-1] if stored.ndim == 3 else stored
            exif = Image.Exif()
            for kind, blob in zip(kinds, blobs, strict=True):
                if kind == cv2.IMAGE_METADATA_EXIF:
                    exif.load(blob.tobytes())
            orientation = exif.get(ExifTags.Base.Orientation, 1)
    except (ValueError, IndexError, cv2.error) as error:
        cause = "it is empty, or too large" if isinstance(error, cv2.error) else error
        raise ValueError(f"cannot read {path}: {cause}") from None
    stored = np.atleast_3d(stored)
    if stored.dtype.kind != "f" and stored.dtype not in (np.uint8, np.uint16):
        raise ValueError(f"cannot read {path}: it holds {stored.dtype}, not 8 or 16 bits or floats")
    return stored[..., : 3 if stored.shape[2] >= 3 else 1], orientation


def _upright(stored: np.ndarray, orientation: int) -> np.ndarray:
    stored = stored.transpose(1, 0, 2) if orientation in (5, 6, 7, 8) else stored
    stored = stored[::-1] if orientation in (3, 4, 7, 8) else stored
    return stored[:, ::-1] if orientation in (2, 3, 6, 7) else stored


def _from_srgb(values: np.ndarray) -> np.ndarray:
    return np.where(
        values <= 0.04045, values / 12.92, ((np.maximum(values, 0) + 0.055) / 1.055) ** 2.4
    )


@functools.cache
def _srgb_levels() -> np.ndarray:
    """The nearest 8-bit sRGB level to each 16-bit linear one."""
    edges = _from_srgb((np.arange(255) + 0.5) / 255)
    return np.searchsorted(edges, np.arange(65536) / 65535).astype(np.uint8)


def sixteen_bits(planes: np.ndarray) -> np.ndarray:
    return np.rint(planes.clip(0, 1) * 65535).astype(np.uint16)


def _to_light(stored: np.ndarray, encoding: str) -> Tensor:
    planes = np.ascontiguousarray(stored.transpose(2, 0, 1))
    if planes.dtype.kind == "f":
        return torch.from_numpy(
            (_from_srgb(planes) if encoding == "srgb" else planes).astype(np.float32)
        )
    top = np.iinfo(planes.dtype).max
    if encoding == "linear":
        return torch.from_numpy(np.divide(planes, top, dtype=np.float32))
    return torch.from_numpy(_from_srgb(np.arange(top + 1) / top).astype(np.float32)[planes])
