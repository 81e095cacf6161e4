"""Draws the README's picture from the shipped models: python docs/picture.py"""

from importlib.resources import files
from pathlib import Path

import torch
from matplotlib.figure import Figure

import cfa_ext
from cfa_ext import images, scores

NOISE = 0.01
CROP = ..., slice(72, 168), slice(120, 216)

scene = cfa_ext.read_image(str(files("skimage") / "data" / "chelsea.png"))
learned, bayer = cfa_ext.load("learned-conv"), cfa_ext.load("bayer-conv")
colours = 3 * learned.sensor.responses()
mosaic = learned.capture(scene, NOISE, torch.Generator().manual_seed(0))
panels = {
    "The learned tile": 0.03 + 0.85 * colours,
    f"Its mosaic at noise {NOISE}": 2 * mosaic[CROP] * colours.repeat(1, 12, 12),
}
for name, camera in ("Reconstructed", learned), ("From Bayer, same light", bayer):
    estimate = scores.simulate(camera, scene, NOISE, 0)[CROP]
    panels[f"{name}, {scores.psnr((estimate - scene[CROP]).square().mean()):.1f} dB"] = estimate

figure = Figure(figsize=(10, 2.75), layout="constrained")
for axes, (title, image) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
    axes.imshow(images.to_srgb(image.numpy()).transpose(1, 2, 0), interpolation="nearest")
    axes.set_title(title, fontsize=10)
    axes.set(xticks=[], yticks=[])
figure.savefig(Path(__file__).with_suffix(".png"), dpi=90)
