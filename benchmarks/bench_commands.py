"""The commands as whole processes: start-up, and how well files overlap computing."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import cfa_ext
from cfa_ext import images, scores
from cfa_ext.scenes import read_scenes

from harness import Bench


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def commands(b: Bench) -> None:
    def cfa(*arguments: object) -> float:
        command = [sys.executable, "-m", "cfa_ext", *map(str, arguments)]
        return min(
            seconds(lambda: subprocess.run(command, check=True, capture_output=True))
            for _ in range(1 if b.quick else 2)
        )

    b.report("cfa --help", seconds=cfa("--help"))
    camera = b.camera()
    count, shape = (2, (96, 96)) if b.quick else (17, (1359, 2041))
    options = "--model", b.out / "model.safetensors", "--device", b.device
    mosaic = b.mosaic(camera, 1, *shape)[0]
    scene = camera.reconstruct(mosaic).cpu()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for kind, image in ("mosaics", mosaic), ("scenes", scene):
            (folder / kind).mkdir()
            for index in range(count):
                cfa_ext.write_image(folder / kind / f"{index}.png", image)

        def overlap(
            command: str,
            kind: str,
            extra: list[object],
            files: Callable[[], object],
            compute: Callable[[], object],
        ) -> None:
            # A run on one file holds the start-up, so the difference is the steady cost of a file.
            one, whole = (
                cfa(command, path, *options, *extra)
                for path in (folder / kind / "0.png", folder / kind)
            )
            each = 1000 * (whole - one) / (count - 1)
            parts = b.times({"files": files, "computing": compute}, seconds=2)
            figures = {"first file s": one, "ms per further file": each} | {
                f"{key} alone ms": ms for key, ms in parts.items()
            }
            b.report(f"cfa {command}", **figures, **{"x the longer": each / max(parts.values())})

        overlap(
            "reconstruct",
            "mosaics",
            ["--out", folder / "out"],
            lambda: (
                images.read_mosaic(folder / "mosaics/0.png"),
                cfa_ext.write_image(folder / "x.png", scene),
            ),
            lambda: camera.reconstruct(mosaic),
        )
        overlap(
            "eval",
            "scenes",
            [],
            lambda: list(read_scenes([folder / "scenes/0.png"], None)),
            lambda: scores.evaluate([scores.Trial("", camera, 0.01)], [(folder, scene, "")]),
        )
