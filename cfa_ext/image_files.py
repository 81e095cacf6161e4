"""Image files to stored values and back, through OpenCV and tifffile."""

import io
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import tifffile
from PIL import ExifTags, Image

TIFF, LOSSY = (".tif", ".tiff"), (".jpg", ".jpeg")
SUFFIXES = (".png", *TIFF, *LOSSY)


@dataclass
class Stored:
    values: np.ndarray  # (H, W, 1 or 3): uint8, uint16 or floats
    orientation: int = 1  # EXIF's
    description: str = ""

    def upright(self) -> np.ndarray:
        values, turn = self.values, self.orientation
        values = values.transpose(1, 0, 2) if turn in (5, 6, 7, 8) else values
        values = values[::-1] if turn in (3, 4, 7, 8) else values
        return values[:, ::-1] if turn in (2, 3, 6, 7) else values


def decode(path: Path) -> Stored:
    content = path.read_bytes()
    try:
        stored = _from_tiff(content) if path.suffix.lower() in TIFF else _from_opencv(content)
    except cv2.error:
        raise ValueError(f"cannot read {path}: it is empty, or over 2^30 pixels") from None
    except Exception as error:  # each codec has errors of its own
        raise ValueError(f"cannot read {path}: {error}") from None
    values = np.atleast_3d(stored.values)
    if values.dtype.kind != "f" and values.dtype not in (np.uint8, np.uint16):
        raise ValueError(f"cannot read {path}: it holds {values.dtype}, not 8 or 16 bits or floats")
    stored.values = values[..., : 3 if values.shape[2] >= 3 else 1]
    return stored


def encode(planes: np.ndarray, suffix: str, description: str = "") -> memoryview:
    """The bytes of a file that holds `planes`, (1 or 3, H, W)."""
    if suffix in TIFF:
        file = io.BytesIO()
        values, kind = (
            (planes.transpose(1, 2, 0), "rgb") if len(planes) == 3 else (planes[0], "minisblack")
        )
        tifffile.imwrite(
            file, values, photometric=kind, description=description or None, metadata=None
        )
        return file.getbuffer()
    exif = Image.Exif()
    exif[ExifTags.Base.ImageDescription] = description
    blobs = (
        [np.frombuffer(exif.tobytes().removeprefix(b"Exif\0\0"), np.uint8)] if description else []
    )
    kinds = [cv2.IMAGE_METADATA_EXIF] * len(blobs)
    done, content = cv2.imencodeWithMetadata(suffix, cv2.merge(list(planes[::-1])), kinds, blobs)
    if not done:
        raise ValueError(f"a {suffix} file cannot hold {planes.shape[2]}x{planes.shape[1]} pixels")
    return content.data


def _from_opencv(content: bytes) -> Stored:
    values, kinds, blobs = cv2.imdecodeWithMetadata(
        np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED
    )
    if values is None:
        raise ValueError("it is damaged, or not an image")
    exif = Image.Exif()
    for kind, blob in zip(kinds, blobs, strict=True):
        if kind == cv2.IMAGE_METADATA_EXIF:
            exif.load(blob.tobytes())
    return Stored(
        values[..., 2::-1] if values.ndim == 3 else values,
        exif.get(ExifTags.Base.Orientation, 1),
        str(exif.get(ExifTags.Base.ImageDescription, "")),
    )


def _from_tiff(content: bytes) -> Stored:
    """OpenCV misreads deep planar files, and tifffile has no LZW, JPEG or palettes of its own."""
    with tifffile.TiffFile(io.BytesIO(content)) as tiff:
        page = tiff.pages.first
        turn, planar = int(page.tags.valueof("Orientation", 1)), page.axes[0] == "S"
        if page.imagewidth * page.imagelength > 2**30:
            raise ValueError("it is over 2^30 pixels")
        plain = page.photometric in (tifffile.PHOTOMETRIC.RGB, tifffile.PHOTOMETRIC.MINISBLACK)
        codecs = page.compression in tifffile.TIFF.DECOMPRESSORS and page.predictor in (1, 2)
        if (plain and codecs and page.bitspersample % 8 == 0) or (
            planar and page.bitspersample > 8
        ):
            values = np.moveaxis(page.asarray(), 0, -1) if planar else page.asarray()
        else:  # OpenCV turns a TIFF upright whatever it is told, so turn it back
            turned = np.atleast_3d(_from_opencv(content).values)
            values = Stored(turned, {6: 8, 8: 6}.get(turn, turn)).upright()
        return Stored(values, turn, page.description)
