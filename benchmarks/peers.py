"""Noise-free Bayer demosaicking: our models beside published methods, by the same protocol.

pip install colour-demosaicing
python benchmarks/peers.py KODAK_FOLDER MCMASTER_FOLDER
"""

import argparse
import functools
import time
from pathlib import Path

import cv2
import numpy as np
import torch
from colour_demosaicing import demosaicing_CFA_Bayer_Malvar2004, demosaicing_CFA_Bayer_Menon2007
from torch import Tensor

import cfa_ext
from cfa_ext import scores
from cfa_ext.scenes import read_scenes
from cfa_ext.sources import find_images


def through_numpy(method, mosaic: Tensor) -> Tensor:
    return torch.from_numpy(method(mosaic[0].numpy())).permute(2, 0, 1).float()


def opencv(mosaic: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(
        np.rint(mosaic * 255).astype(np.uint8), cv2.COLOR_BayerGBRG2RGB_EA
    ) / np.float32(255)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--model", action="append", help="default: bayer-clean")
    options = parser.parse_args()
    cameras = {name: cfa_ext.load(name) for name in options.model or ["bayer-clean"]}
    methods = {
        name: functools.partial(c.reconstruct, pattern="GBRG") for name, c in cameras.items()
    }
    for name, method in {
        "Menon 2007": functools.partial(demosaicing_CFA_Bayer_Menon2007, pattern="GBRG"),
        "Malvar 2004": functools.partial(demosaicing_CFA_Bayer_Malvar2004, pattern="GBRG"),
        "OpenCV edge-aware": opencv,
    }.items():
        methods[name] = functools.partial(through_numpy, method)

    sensor = cfa_ext.Sensor("GBRG")
    sets = [
        [scene for _, scene, _ in scores.scorable(read_scenes(find_images(f), "linear"))]
        for f in options.folders
    ]
    frame = 3 * sensor(sets[0][0].repeat(1, 5, 5)[None, :, :1360, :2000])[0]
    print(f"{'':20}", *(f"{folder.name:>10}" for folder in options.folders), "  2.7 MP, s")
    for name, method in methods.items():
        means = []
        for scenes in sets:
            score = scores.Score()
            for scene in scenes:
                score.add(method(3 * sensor(scene[None])[0]), scene)
            means.append(score.summary()["mean_psnr"])
        method(frame)
        start = time.perf_counter()
        method(frame)
        print(
            f"{name:20}",
            *(f"{mean:10.2f}" for mean in means),
            f"{time.perf_counter() - start:10.3f}",
        )


if __name__ == "__main__":
    main()
