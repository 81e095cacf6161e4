"""Camera RAW files: LibRaw unpacks them, and a model takes the place of its demosaicking."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cfa_ext.files import StrPath
from cfa_ext.pattern import Pattern

RAW_SUFFIXES = (
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".iiq", ".kdc", ".mef"),
    *(".mos", ".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".rwl", ".sr2"),
    *(".srf", ".srw"),
)
CELL = 16  # pixels, over which a reconstruction's colour is held to the readings'


@dataclass
class Raw:
    """`raw.develop(camera.reconstruct(raw.balanced(), raw.pattern))` is the photograph."""

    mosaic: Tensor  # (1,H,W) without the margins: 0 is the black level, and 1 the white
    pattern: Pattern
    gains: Tensor  # the white balance at each site of the tile; the least is 1
    matrix: Tensor  # from balanced camera colours to linear sRGB
    flip: int  # LibRaw's: 1 mirrors, 2 turns upside down, and then 4 transposes
    aspect: float  # a pixel's width over its height

    def balanced(self) -> Tensor:
        """Every colour clips at the same level, so that what saturated the sensor stays white."""
        mosaic = self.mosaic.clone()
        for rows, gains in _by_row(mosaic, self.gains):
            rows *= gains
        return mosaic.clamp_(-1, 1)

    def develop(self, rgb: Tensor) -> Tensor:
        """Camera colours (3,H,W) to upright linear sRGB."""
        if len(rgb) != 3:
            raise ValueError(f"a RAW file needs a model with three outputs, not {len(rgb)}")
        if self.pattern.letters == "RGB":
            readings = self.balanced()[0].to(rgb)
            rgb = self._uncast(readings, rgb).masked_fill_(_blown(readings), 1)
        rgb = (self.matrix.to(rgb) @ rgb.flatten(1)).view_as(rgb).clamp_(0, 1)
        if self.aspect != 1:
            stretch = max(1, 1 / self.aspect), max(1, self.aspect)
            size = [round(side * by) for side, by in zip(rgb.shape[1:], stretch, strict=True)]
            rgb = functional.interpolate(rgb[None], size, mode="bilinear")[0]
        if axes := [axis for bit, axis in ((1, 2), (2, 1)) if self.flip & bit]:
            rgb = rgb.flip(axes)
        return rgb.mT.contiguous() if self.flip & 4 else rgb

    def _uncast(self, readings: Tensor, rgb: Tensor) -> Tensor:
        """`rgb`, moved to the readings' local average. A model's bias, too small to count in
        linear light, would tint the shadows of an sRGB picture.
        """
        rows, columns = self.pattern.period
        cells = max(1, rgb.shape[1] // CELL), max(1, rgb.shape[2] // CELL)
        cast, sites = rgb.new_zeros(3, *cells), "".join(self.pattern.rows)
        for (y, x), letter in zip(np.ndindex(rows, columns), sites, strict=True):
            colour = "RGB".index(letter)
            misfit = readings[y::rows, x::columns] - rgb[colour, y::rows, x::columns]
            cast[colour] += functional.adaptive_avg_pool2d(misfit[None], cells)[0] / sites.count(
                letter
            )
        # Bilinear, in two steps: torch's own takes longer on a CPU than the rest of this together.
        wide = functional.interpolate(cast, rgb.shape[2], mode="linear")
        at = ((torch.arange(rgb.shape[1]).to(rgb) + 0.5) * cells[0] / rgb.shape[1] - 0.5).relu()
        out = rgb.clone()
        for strip, y in zip(out.split(CELL, 1), at.split(CELL), strict=True):
            below = (y + 1).clamp(max=cells[0] - 1)
            strip += torch.lerp(wide[:, y.long()], wide[:, below.long()], y.frac()[:, None])
        return out


def read_raw(path: StrPath) -> Raw:
    try:
        import rawpy
    except ImportError:
        raise ValueError(f"{path} is a RAW file, which needs rawpy: pip install rawpy") from None
    try:
        with Path(path).open("rb") as file, rawpy.imread(file) as raw:
            if raw.raw_type != rawpy.RawType.Flat or raw.num_colors < 3:
                raise ValueError(f"{path} is no colour mosaic: it is demosaicked, or monochrome")
            return _unpack(raw)
    except (rawpy.LibRawError, NotImplementedError) as error:
        cause = error.args[0].decode() if isinstance(error.args[0], bytes) else error
        raise ValueError(
            f"cannot read {path} as a RAW file: it is damaged or unknown to LibRaw ({cause})"
        ) from None


def _unpack(raw: Any) -> Raw:
    rows, columns = raw.raw_pattern.shape
    margins = raw.sizes.top_margin, raw.sizes.left_margin
    sites = np.array(
        [
            [raw.raw_color(margins[0] + y, margins[1] + x) for x in range(columns)]
            for y in range(rows)
        ]
    )
    pattern = Pattern(tuple("".join(chr(raw.color_desc[i]) for i in row) for row in sites))

    flip, aspect = raw.sizes.flip, raw.sizes.pixel_aspect
    black = np.array(raw.black_level_per_channel, np.float32)
    mosaic = torch.from_numpy(raw.raw_image_visible.astype(np.float32))[None]
    darkest = float(black[sites].max())  # so that every colour can reach 1
    white, brightest = raw.white_level - darkest, mosaic.max().item() - darkest
    for lines, levels in _by_row(mosaic, torch.from_numpy(black[sites])):
        lines -= levels
    # Many sensors saturate a little under their stated white, which would leave highlights pink.
    mosaic /= brightest if 0.75 * white < brightest < white else white

    gains, matrix = np.ones(4), torch.eye(3)
    if pattern.letters == "RGB":  # a model for other filters gives RGB by itself
        as_shot = np.array(raw.camera_whitebalance)
        gains = as_shot if (as_shot[:3] > 0).all() else np.array(raw.daylight_whitebalance)
        gains[3] = gains[3] or gains[1]
        matrix = _measure_matrix(raw, sites, black)
    by_site = torch.from_numpy(gains[sites] / gains[sites].min()).float()
    return Raw(mosaic, pattern, by_site, matrix, flip, aspect)


def _measure_matrix(raw: Any, sites: np.ndarray, black: np.ndarray) -> Tensor:
    """LibRaw takes it from the file or from one of its tables, and not all of those are exposed.
    So it is given three stripes to render, each a grey with a little more of one colour.
    """
    stripes = 0.4 + 0.1 * np.eye(3)
    image, (rows, columns) = raw.raw_image_visible, sites.shape
    for y, x in np.ndindex(rows, columns):
        site, level = image[y::rows, x::columns], black[sites[y, x]]
        colours = stripes[:, "RGB".index(chr(raw.color_desc[sites[y, x]]))]
        for stripe, colour in zip(np.array_split(site, 3), colours, strict=True):
            stripe[:] = round(level + colour * (raw.white_level - black.min()))
    rendered = raw.postprocess(
        half_size=True,
        user_wb=[1, 1, 1, 1],
        user_flip=0,
        gamma=(1, 1),
        no_auto_bright=True,
        adjust_maximum_thr=0,
        output_bps=16,
    )
    if abs(rendered.shape[0] - len(image) / 2) > 2 and raw.sizes.pixel_aspect == 1:
        raise NotImplementedError("its pixels lie on a diagonal grid")
    seen = rendered[len(rendered) * np.array([1, 3, 5]) // 6, rendered.shape[1] // 2] / 65535
    matrix = torch.from_numpy(np.linalg.solve(stripes, seen).T).float()
    return matrix / matrix.sum(1, keepdim=True)  # white stays white, whatever the rounding


def _blown(readings: Tensor) -> Tensor:
    """Where a pixel and its eight neighbours all clipped."""
    clipped = functional.pad(readings >= 1, (1, 1, 1, 1), value=True)
    clipped = clipped[:-2] & clipped[1:-1] & clipped[2:]
    return clipped[:, :-2] & clipped[:, 1:-1] & clipped[:, 2:]


def _by_row(mosaic: Tensor, tile: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The mosaic's rows under each row of the tile, with that row repeated across them."""
    width = mosaic.shape[2]
    for y, row in enumerate(tile):
        yield mosaic[:, y :: len(tile)], row.repeat(math.ceil(width / len(row)))[:width]
