"""Image files to stored values and back, through OpenCV, tifffile and NumPy."""

import io
import math
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import tifffile
from PIL import ExifTags, Image

from cfa_ext.optics import MAX_CHANNELS
from cfa_ext.sources import LEAST_BANDS, NUMPY, TIFF, band_files, check_numbering

MAX_PIXELS = 2**30  # OpenCV's limit too; a cube may hold as many values as such a colour picture


@dataclass
class Stored:
    values: np.ndarray  # (H, W, channels): uint8, uint16 or floats
    orientation: int = 1  # EXIF's
    description: str = ""

    def upright(self) -> np.ndarray:
        values, turn = self.values, self.orientation
        values = values.transpose(1, 0, 2) if turn in (5, 6, 7, 8) else values
        values = values[::-1] if turn in (3, 4, 7, 8) else values
        return values[:, ::-1] if turn in (2, 3, 6, 7) else values


def decode(path: Path) -> Stored:
    """Alpha is dropped."""
    if path.is_dir():
        return _from_bands(path)
    suffix = path.suffix.lower()
    reader = _from_numpy if suffix == NUMPY else _from_tiff if suffix in TIFF else _from_opencv
    path.open("rb").close()  # the system's own error, not a codec's
    try:
        stored = reader(path)
    except cv2.error:
        raise ValueError(f"cannot read {path}: it is empty, or over 2^30 pixels") from None
    except Exception as error:  # each codec has errors of its own
        cause = "it is damaged" if isinstance(error, LookupError) else error
        raise ValueError(f"cannot read {path}: {cause}") from None
    stored.values = values = np.atleast_3d(stored.values)
    if values.dtype.kind != "f" and values.dtype.str[1:] not in ("u1", "u2"):
        raise ValueError(f"cannot read {path}: it holds {values.dtype}, not 8 or 16 bits or floats")
    return stored


def encode(planes: np.ndarray, suffix: str, description: str = "") -> memoryview:
    """The bytes of a file that holds `planes`, (C, H, W)."""
    file, values = io.BytesIO(), planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0)
    if suffix == NUMPY:
        np.save(file, values)
        file.write(description.encode())  # readers stop at the array's end
        return file.getbuffer()
    if suffix in TIFF:
        tifffile.imwrite(
            file,
            values,
            photometric="rgb" if len(planes) == 3 else "minisblack",
            planarconfig="contig" if len(planes) > 1 else None,
            description=description or None,
            metadata=None,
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


def _check_size(shape: tuple[int, ...], channels: int) -> None:
    if not 0 < math.prod(shape) <= MAX_PIXELS * min(channels, 3):
        raise ValueError("it is empty, or over 2^30 pixels or three times as many values")
    if channels > MAX_CHANNELS:
        raise ValueError(f"it has {channels} channels, over the limit of {MAX_CHANNELS}")


def _band_axis(shape: tuple[int, ...]) -> int:
    """Arrays come with the bands first or last: it is the shorter of the two."""
    if len(shape) != 3 or shape[0] == shape[2]:
        raise ValueError(f"its shape {shape} is not plainly (H, W, bands) or (bands, H, W)")
    axis = 0 if shape[0] < shape[2] else 2
    _check_size(shape, shape[axis])
    return axis


def _from_numpy(path: Path) -> Stored:
    array = np.lib.format.open_memmap(path, "r")  # never unpickles, and reads only the header
    if array.ndim == 2:
        _check_size(array.shape, 1)
        after = np.fromfile(path, np.uint8, 1024, offset=array.offset + array.nbytes)
        return Stored(np.array(array), description=after.tobytes().decode(errors="replace"))
    return Stored(np.moveaxis(array, _band_axis(array.shape), 2).copy("K").view(np.ndarray))


def _from_bands(folder: Path) -> Stored:
    if not (files := band_files(folder)):
        raise ValueError(
            f"cannot read {folder}: a folder of bands holds {LEAST_BANDS} or more numbered grey "
            "PNG files of one size"
        )
    check_numbering(folder, files)
    bands = [decode(files[0]).values]
    try:
        _check_size((len(files), *bands[0].shape), len(files))
    except ValueError as error:
        raise ValueError(f"cannot read {folder} as a folder of bands: {error}") from None
    for file in files[1:]:
        bands.append(decode(file).values)
        if bands[-1].dtype != bands[0].dtype:
            raise ValueError(f"cannot read {folder}: {file.name} differs in its bit depth")
    return Stored(np.stack([band[..., 0] for band in bands]).transpose(1, 2, 0))


def _from_opencv(path: Path) -> Stored:
    values, kinds, blobs = cv2.imdecodeWithMetadata(
        np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED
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


def _from_tiff(path: Path) -> Stored:
    """OpenCV misreads deep planar files, and tifffile has no LZW, JPEG or palettes of its own."""
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        turn, planar = int(page.tags.valueof("Orientation", 1)), page.axes[0] == "S"
        grey = page.photometric == tifffile.PHOTOMETRIC.MINISBLACK
        alphas = sum(kind != tifffile.EXTRASAMPLE.UNSPECIFIED for kind in page.extrasamples)
        channels = page.samplesperpixel - alphas if grey else 3
        _check_size((page.imagelength, page.imagewidth, channels), channels)
        stack = [p for p in tiff.pages if p.shape == page.shape] if grey and page.ndim == 2 else []
        if len(stack) > 1:  # a page a band, or tifffile's way with (H, W, bands)
            axis = _band_axis((len(stack), *page.shape))
            return Stored(np.moveaxis(np.stack([p.asarray() for p in stack]), axis, 2), turn)
        plain = grey or page.photometric == tifffile.PHOTOMETRIC.RGB
        codecs = page.compression in tifffile.TIFF.DECOMPRESSORS and page.predictor in (1, 2)
        beyond_opencv = (planar and page.bitspersample > 8) or (grey and channels > 1)
        if (plain and codecs and page.bitspersample % 8 == 0) or beyond_opencv:
            values = np.moveaxis(page.asarray(), 0, -1) if planar else page.asarray()
        else:  # OpenCV turns a TIFF upright whatever it is told, so turn it back
            turned = np.atleast_3d(_from_opencv(path).values)
            values = Stored(turned, {6: 8, 8: 6}.get(turn, turn)).upright()
        return Stored(np.atleast_3d(values)[..., :channels], turn, page.description)
