"""Timing, inputs and the results file that the benchmarks share."""

import functools
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import cfa_ext
from cfa_ext import ops, reference
from cfa_ext.data import ImageSet
from cfa_ext.settings import Settings
from cfa_ext.sources import find_images
from cfa_ext.train import Trainer


@dataclass
class Bench:
    device: torch.device
    out: Path
    data: Path | None
    encoding: str | None
    quick: bool  # tiny sizes and no compilation: shows that the script works, and measures nothing
    stage: str
    rows: list[dict[str, Any]] = field(default_factory=list)

    def report(self, work: str, **figures: Any) -> None:
        """Saves a row at once, so that a later failure loses nothing."""
        self.rows.append({"work": work, **figures})
        (self.out / f"{self.stage}.json").write_text(json.dumps(self.rows, indent=1))

    def versus(
        self,
        work: str,
        ours: Callable[[], object],
        rivals: dict[str, Callable[[], object]],
        count: int = 1,
    ) -> float:
        """Reports the time of one of the `count` units in each call, and our lead."""
        if self.device.type == "cuda":  # a rival that fails to compile must not cost our figure
            self.report(work, **{"ours alone ms": self.times({"": ours})[""] / count})
        times = {name: ms / count for name, ms in self.times({"ours": ours, **rivals}).items()}
        ratios = {f"x {name}": times[name] / times["ours"] for name in rivals}
        self.report(work, **{f"{name} ms": t for name, t in times.items()}, **ratios)
        return times["ours"]

    def times(
        self, calls: dict[str, Callable[[], object]], seconds: float = 0.6
    ) -> dict[str, float]:
        """Median milliseconds of each call. They take turns, so that drift touches all alike."""
        repeats, samples = {}, {name: [] for name in calls}
        for name, call in calls.items():
            call()
            first = self.time(call)
            repeats[name] = 1 if self.quick else max(1, min(100, int(seconds * 1000 / 3 / first)))
            samples[name] += [first] * (first > 1000)  # a long run is too dear to throw away
        for _ in range(1 if self.quick else 3):
            for name, call in calls.items():
                if len(samples[name]) < 3 or repeats[name] > 1:
                    samples[name] += [self.time(call) for _ in range(repeats[name])]
        return {name: statistics.median(values) for name, values in samples.items()}

    def time(self, call: Callable[[], object]) -> float:
        if self.device.type == "cpu":
            start = time.perf_counter()
            call()
            return 1000 * (time.perf_counter() - start)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end)

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function if self.quick else torch.compile(function, dynamic=False)

    def graphed(self, call: Callable[[], Any]) -> Callable[[], Any]:
        """On a GPU, a replay of `call` that returns its result; it is captured at first use."""

        @functools.cache
        def capture() -> tuple[torch.cuda.CUDAGraph, Any]:
            stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                for _ in range(3):
                    call()
            with torch.cuda.graph(graph, stream=stream):
                return graph, call()

        def replay() -> Any:
            graph, result = capture()
            graph.replay()
            return result

        return call if self.device.type == "cpu" else replay

    def paths(self) -> list[Path]:
        samples = Path(str(files("skimage"))) / "data"
        names = "astronaut.png", "coffee.png", "motorcycle_left.png", "chelsea.png"
        return find_images(self.data)[:48] if self.data else [samples / name for name in names]

    def pictures(self) -> ImageSet:
        return ImageSet.read(self.paths(), self.encoding, (64, 64))

    def camera(self) -> cfa_ext.Camera:
        """A briefly trained one: real weights, as zeros and noise can time differently."""
        path = self.out / "model.safetensors"
        if not path.exists():
            settings = Settings(
                "chakrabarti", steps=3 if self.quick else 200, encoding=self.encoding
            )
            Trainer(settings, self.pictures(), device=self.device).run().save(path)
        return cfa_ext.load(path, self.device)

    def mosaic(self, camera: cfa_ext.Camera, batch: int, height: int, width: int) -> Tensor:
        """A noisy capture of a photograph, repeated to fill the frame."""
        scene = cfa_ext.read_image(self.paths()[0], self.encoding)
        tile = camera.capture(scene[:, : scene.shape[1] // 8 * 8, : scene.shape[2] // 8 * 8], 0.01)
        ys, xs = (
            torch.arange(n, device=self.device) % tile.shape[1 + a]
            for a, n in enumerate((height, width))
        )
        return tile[:, ys][:, :, xs].repeat(batch, 1, 1, 1)


def twins() -> Any:
    """A context or decorator in which the model runs on plain PyTorch."""
    names = "mosaic_sample", "log_linear", "dense", "convolve", "gate_sum", "cut_patches"
    return mock.patch.multiple(ops, **{name: getattr(reference, name) for name in names})


def decibels(a: Tensor, b: Tensor) -> float:
    return -10 * (a.double() - b.double()).square().mean().clamp(min=1e-30).log10().item()
