"""Runs a recipe's stages: the clock, validation, the history and checkpoints."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from cfa_ext import scores, store
from cfa_ext.camera import Camera
from cfa_ext.data import ImageSet
from cfa_ext.decoders import DECODERS, Decoder
from cfa_ext.job import Job
from cfa_ext.ranks import Ranks
from cfa_ext.recipes import RECIPES
from cfa_ext.sensor import Sensor
from cfa_ext.settings import Settings, first_difference
from cfa_ext.stepper import Stage, Stepper

SLICE_SECONDS = 0.25  # the device runs this long between looks at the clock and the loss
CHECKPOINT_SECONDS = 20
RECORDS = 6  # per stage
VALIDATION_CROPS = 96

Watch = Callable[[str, float, list[dict[str, Any]]], None]


def blank_camera(settings: Settings) -> Camera:
    """The sensor to train, unless it is hopeless, with a stand-in decoder of the right shape."""
    sensor = Sensor(settings.tile, settings.size, settings.optics, settings.limits)
    usable = sensor.filters[sensor.rules.allowed.flatten(1).any(1)]
    needed = min(3, sensor.optics.outputs, sensor.optics.channels)
    if min(int(torch.linalg.matrix_rank(usable, rtol=1e-4)), sensor.rules.variety()) < needed:
        what = f"the tile {settings.pattern}" if settings.tile else "such a learned tile"
        count = "three" if needed == 3 else needed
        raise ValueError(
            f"{what} cannot recover {count} colours: it needs {count} independent filters"
        )
    block = DECODERS[settings.decoder].block_for(sensor.period)
    return Camera(sensor, Decoder(block, sensor.optics.outputs))


def patch_size(settings: Settings) -> tuple[int, int]:
    kind = DECODERS[settings.decoder]
    return kind.patch(kind.block_for(settings.tile.period if settings.tile else settings.size))


@dataclass
class Position:
    """How far a run has come; with the tensors, all that resuming needs."""

    stage: int = 0
    stage_step: int = 0
    stage_start: float = 0.0
    step: int = 0
    decoder_steps: int = 0  # those of `step` that trained the decoder
    seconds: float = 0.0  # at the last checkpoint
    history: list[dict[str, Any]] = field(default_factory=list)


class Trainer:
    """`Trainer(settings, pictures).run()` gives the trained camera.

    `checkpoint` is a file to keep the run's state in, and to go on from if it exists. Setting
    `stop` makes the run save and raise KeyboardInterrupt. `ranks` share each batch.
    """

    def __init__(
        self,
        settings: Settings,
        pictures: ImageSet,
        validation: ImageSet | None = None,
        device: torch.device | None = None,
        checkpoint: Path | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        self.settings, self.checkpoint, self.ranks = settings, checkpoint, ranks or Ranks()
        self.device = device or torch.device("cpu")
        self.pictures, self.validation = pictures.to(self.device), validation or pictures
        self.identity = {**settings.stored(), "data": pictures.fingerprint()}
        self.at, self.stop = Position(), False
        least = patch_size(settings)
        if (pictures.table[:, 1:] < torch.tensor(least)).any():
            raise ValueError(f"a training picture is smaller than a {least[0]}x{least[1]} patch")

    def run(self, watch: Watch = lambda *_: None) -> Camera:
        """`watch` is told the stage's name, its progress and the history several times a second."""
        saved = self._read_checkpoint()
        if len(self.ranks.gather(self.at.step).unique()) > 1:
            raise ValueError("the ranks see different checkpoints: they need one shared run folder")
        self.origin = time.perf_counter() - self.at.seconds
        with _seeded(self.settings.seed, self.device):
            self.camera = camera = blank_camera(self.settings).to(self.device)
            job = Job(self.settings, camera, self.pictures, self.ranks, self._check_stop)
            for index, stage in enumerate(RECIPES[self.settings.recipe](job)):
                if index < self.at.stage:
                    continue
                if saved:
                    self._restore(stage, saved)
                else:
                    self.at.stage_step, self.at.stage_start = 0, self._seconds()
                saved, self.at.stage = None, index
                self.ranks.follow(camera)
                self._run_stage(stage, watch)
                if not stage.has_decoder:  # set-up follows, which cannot save if it is stopped
                    self._save(stage)
            camera.sensor.freeze()
            self._record("final", None, validated=True)
        spent = {"steps": self.at.decoder_steps, "seconds": round(self._seconds(), 1)}
        sensor = Sensor(camera.pattern, optics=self.settings.optics)
        return Camera(sensor, camera.decoder, self.identity | spent).to(self.device).eval()

    def _seconds(self) -> float:
        """By the leader's clock, so that all ranks take the same decisions."""
        return self.ranks.gather(time.perf_counter() - self.origin)[0].item()

    def _check_stop(self) -> None:
        if self.ranks.gather(self.stop).any():
            raise KeyboardInterrupt

    def _run_stage(self, stage: Stage, watch: Watch) -> None:
        at, stepper = self.at, Stepper(stage, self.at.step, self.device, self.ranks)
        allowed = max(stage.deadline - at.stage_start, 1e-3)
        count, pace, now = 1, 0.0, self._seconds()

        def progress(ahead: int = 0) -> float:
            by_time = (now + ahead * pace - at.stage_start) / allowed
            steps = at.stage_step + ahead
            return min(1.0, max(steps / stage.steps, min(by_time, steps / stage.least_steps)))

        recorded = int(progress() * RECORDS) if at.stage_step else -1
        while at.stage_step < stage.steps and progress() < 1:
            next_record = (recorded + 1) / RECORDS * stage.steps if recorded >= 0 else 0
            count = int(max(1, min(count, min(next_record, stage.steps) - at.stage_step)))
            began = now = self._seconds()
            loss = stepper.run(
                [stage.schedule(at.stage_step + i, progress(i)) for i in range(count)]
            )
            loss, now = self.ranks.gather(loss).mean().item(), self._seconds()
            if not math.isfinite(loss):
                raise ArithmeticError(
                    f"the loss diverged near step {at.step}; the last checkpoint is kept"
                )
            at.step, at.stage_step = at.step + count, at.stage_step + count
            at.decoder_steps += count if stage.has_decoder else 0
            pace = (now - began) / count
            count = min(2 * count, math.ceil(SLICE_SECONDS / pace))
            if int(progress() * RECORDS) > recorded:
                recorded = int(progress() * RECORDS)
                self._record(stage.name, loss, stage.has_decoder)
            watch(stage.name, progress(), at.history)
            stop = bool(self.ranks.gather(self.stop).any())
            # The next slice must not carry the wait past its limit.
            if stop or now + count * pace > at.seconds + CHECKPOINT_SECONDS:
                self._save(stage)
            if stop:
                raise KeyboardInterrupt
        watch(stage.name, 1.0, at.history)

    def _record(self, stage: str, loss: float | None, validated: bool) -> None:
        sensor = self.camera.sensor
        self.at.history.append(
            {
                "stage": stage,
                "step": self.at.step,
                "seconds": round(self._seconds(), 2),
                "loss": loss,
                "pattern": str(sensor.pattern),
                "entropy": sensor.entropy(),
                "validation": self._validate() if validated else None,
            }
        )

    @torch.no_grad()
    def _validate(self) -> float:
        """The median PSNR, through the hard tile, of the same noisy crops every time."""
        sensor, decoder = self.camera.sensor, self.camera.decoder
        smallest = self.validation.table[:, 1:].amin(0).tolist()
        height, width = (
            block * min(10, side // block)
            for block, side in zip(decoder.block, smallest, strict=True)
        )
        shape = VALIDATION_CROPS, height, width
        scenes, light = self.validation.cut(sensor, -2000, 0, shape, self.settings.noise)
        estimates = torch.cat([decoder(s) for s in sensor.select(light, hard=True).split(4)]).clamp(
            0, 1
        )
        errors = (estimates - self.camera.target(scenes)).square().mean((1, 2, 3))
        return scores.psnr(errors).median().item()

    def _save(self, stage: Stage) -> None:
        if not self.checkpoint:
            return
        tensors = {f"camera.{name}": t for name, t in self.camera.state_dict().items()}
        for number, optimiser in enumerate(stage.optimisers):
            for index, state in optimiser.state_dict()["state"].items():
                tensors |= {f"optimiser{number}.{index}.{name}": t for name, t in state.items()}
        if not all(t.isfinite().all() for t in tensors.values()):
            raise ArithmeticError(
                f"the weights diverged near step {self.at.step}; the last checkpoint is kept"
            )
        self.at.seconds = self._seconds()
        if self.ranks.leads:
            header = {"run": self.identity, "position": asdict(self.at)}
            store.write(self.checkpoint, "checkpoint", header, tensors)

    def _read_checkpoint(self) -> dict[str, torch.Tensor] | None:
        if not self.checkpoint or not self.checkpoint.exists():
            return None
        header, tensors = store.read(self.checkpoint, "checkpoint")
        if difference := first_difference(header["run"], self.identity):
            raise ValueError(f"cannot resume: the run was started with {difference}")
        self.at = Position(**header["position"])
        return tensors

    def _restore(self, stage: Stage, tensors: dict[str, torch.Tensor]) -> None:
        def part(prefix: str) -> dict[str, torch.Tensor]:
            return {k.removeprefix(prefix): t for k, t in tensors.items() if k.startswith(prefix)}

        self.camera.load_state_dict(part("camera."))
        for number, optimiser in enumerate(stage.optimisers):
            saved = optimiser.state_dict()
            indices = (index for group in saved["param_groups"] for index in group["params"])
            saved["state"] = {index: part(f"optimiser{number}.{index}.") for index in indices}
            optimiser.load_state_dict(saved)
        self.origin = time.perf_counter() - self.at.seconds


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds the weights' start, and leaves the caller's random state as it was."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        yield
