"""The scoring protocol: PSNR with peak 1, per 64x64 patch and per picture."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cfa_ext.camera import Camera

BORDER, PATCH = 8, 64
QUANTILES = {"q25": 0.25, "q50": 0.5, "q75": 0.75}
BEST = 100.0  # the score of a perfect patch, so that no summary is infinite


def psnr(mean_squared_error: Tensor) -> Tensor:
    return (-10 * mean_squared_error.double().log10()).clamp(max=BEST)


def trim(scene: Tensor) -> Tensor:
    """The part of a picture that is captured for scoring: sides are multiples of 8."""
    return scene[..., : scene.shape[-2] // 8 * 8, : scene.shape[-1] // 8 * 8]


def simulate(camera: Camera, scene: Tensor, noise: float, seed: int) -> Tensor:
    """Capture and reconstruct. One seed gives every camera on a device the same noise."""
    generator = torch.Generator(camera.sensor.logits.device).manual_seed(seed)
    return camera.reconstruct(camera.capture(scene, noise, generator))


@dataclass
class Score:
    """Collects one camera's errors at one noise level."""

    patches: list[Tensor] = field(default_factory=list)  # per picture: (rows, columns) of PSNR
    pictures: list[float] = field(default_factory=list)

    def add(self, estimate: Tensor, scene: Tensor) -> None:
        squared = estimate.new_zeros(1, *estimate.shape[1:])
        for plane, wanted in zip(estimate, scene, strict=True):  # one at a time, to spare memory
            squared += plane.clamp(0, 1).sub_(wanted.to(plane.device)).square_()
        squared = squared.div_(len(estimate))[:, BORDER:-BORDER, BORDER:-BORDER]
        self.pictures.append(psnr(squared.mean()).item())
        fits = min(squared.shape[1:]) >= PATCH
        self.patches.append(
            psnr(functional.avg_pool2d(squared, PATCH))[0].cpu() if fits else torch.empty(0, 0)
        )

    def summary(self) -> dict[str, Any]:
        patches = torch.cat([p.flatten() for p in self.patches])
        quantiles = patches.quantile(patches.new_tensor(list(QUANTILES.values()))).tolist()
        return {
            **dict(zip(QUANTILES, quantiles, strict=True)),
            "mean_psnr": sum(self.pictures) / len(self.pictures),
            "pictures": len(self.pictures),
            "patches": len(patches),
        }


@dataclass
class Trial:
    """One camera at one noise level."""

    name: str
    camera: Camera
    noise: float
    score: Score = field(default_factory=Score)


def scorable(scenes: Iterable[tuple[Path, Tensor, str]]) -> Iterator[tuple[Path, Tensor, str]]:
    """The scenes that the protocol can score, trimmed."""
    largest, least = 0, PATCH + 2 * BORDER
    for path, scene, encoding in scenes:
        side = min(trim(scene).shape[1:])
        if side <= 2 * BORDER:
            warnings.warn(f"skipping {path}: it is too small to score", stacklevel=2)
            continue
        largest = max(largest, side)
        yield path, trim(scene), encoding
    if largest < least:
        raise ValueError(f"scoring needs a picture of at least {least}x{least} pixels")


def evaluate(
    trials: Sequence[Trial], scenes: Iterable[tuple[Path, Tensor, str]], seed: int = 0
) -> list[dict[str, Any]]:
    """Score every trial on the same noisy captures, reading each scene once."""
    encodings = Counter[str]()
    for index, (_, scene, encoding) in enumerate(scorable(scenes)):
        encodings[encoding] += 1
        for trial in trials:
            estimate = simulate(trial.camera, scene, trial.noise, picture_seed(seed, index))
            trial.score.add(estimate, trial.camera.sensor.target(scene))
    protocol = {
        "border": BORDER,
        "patch": PATCH,
        "encoding": "+".join(sorted(encodings)),
        "seed": seed,
    }
    return [
        {
            "model": t.name,
            "pattern": str(t.camera.pattern),
            "noise": t.noise,
            "exposure": t.camera.sensor.optics.exposure,
            "full_well": t.camera.sensor.optics.full_well,
            **t.score.summary(),
            **protocol,
        }
        for t in trials
    ]


def picture_seed(seed: int, index: int) -> int:
    return (seed * 1_000_003 + index) % 2**32


def may_replace(path: Path) -> bool:
    """Whether writing results there loses nothing but earlier results."""
    if not path.is_file():
        return True
    with path.open("rb") as file:
        head = file.read(8192)
    return not head or (head.startswith(b"[") and b'"q50"' in head)
