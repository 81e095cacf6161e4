"""Writes twelve variants of each 8-bit photograph: python docs/vary_photos.py PHOTOS NEW_FOLDER

Three sizes, each also as a negative and with red and blue swapped. These keep the way in which
fine detail is shared between the channels; other orders of the channels do not, and train worse.
"""

import itertools
import sys
from pathlib import Path

from PIL import Image, ImageOps

photos, out = map(Path, sys.argv[1:])
out.mkdir()
for path in sorted(photos.glob("*.png")):
    photo = Image.open(path).convert("RGB")
    for scale in 1, 0.8, 0.6:
        sized = ImageOps.scale(photo, scale)
        for negative, order in itertools.product((False, True), ("RGB", "BGR")):
            toned = ImageOps.invert(sized) if negative else sized
            variant = Image.merge("RGB", [toned.getchannel(channel) for channel in order])
            name = f"{path.stem}-{scale}-{order}{'-negative' * negative}.png"
            variant.save(out / name, compress_level=1)
