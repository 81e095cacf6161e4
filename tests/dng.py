"""Writes a camera's RAW file."""

import numpy as np
import tifffile

from cfa_ext import Pattern

BLACK, WHITE = 1023, 16383
NEUTRAL = np.array([0.5, 1.0, 0.7])
CAMERA_FROM_XYZ = 0.6722, -0.0635, -0.0963, -0.4287, 1.246, 0.2028, -0.0908, 0.2162, 0.5668


def write_dng(path, colours, tile="RGGB", orientation=1, margins=(0, 0), blacks=(BLACK,) * 4):
    """`colours`, (H,W,3), are white-balanced camera colours."""
    rows = Pattern.parse(tile).rows
    sites = np.array([["RGB".index(letter) for letter in row] for row in rows])
    y, x = np.indices(colours.shape[:2])
    colour, black = sites[y % len(sites), x % len(sites)], np.reshape(blacks, (2, 2))[y % 2, x % 2]
    levels = black + (WHITE - BLACK) * (colours * NEUTRAL)[y, x, colour]
    levels = np.pad(levels.round().clip(0, WHITE), [(margins[0], 0), (margins[1], 0)])

    def rationals(values):
        return [part for value in values for part in (round(10_000 * value), 10_000)]

    tags = [
        (274, "H", 1, orientation),
        (33421, "H", 2, sites.shape),
        (33422, "B", sites.size, sites.flatten().tolist()),
        (50706, "B", 4, (1, 4, 0, 0)),
        (50708, "s", 0, "Test camera"),
        (50713, "H", 2, (2, 2)),
        (50714, "H", 4, blacks),
        (50717, "H", 1, WHITE),
        (50721, "2i", 9, rationals(CAMERA_FROM_XYZ)),
        (50728, "2I", 3, rationals(NEUTRAL)),
        (50778, "H", 1, 21),
        (50829, "H", 4, (*margins, *levels.shape)),
    ]
    tifffile.imwrite(
        path, levels.astype(np.uint16), photometric="cfa", extratags=tags, metadata=None
    )
    return path
