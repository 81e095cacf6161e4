"""The two ways to train: each yields its stages in turn, preparing the camera between them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cfa_ext import closed_form
from cfa_ext.camera import Camera
from cfa_ext.data import ImageSet
from cfa_ext.decoders import LinearDecoder, PaperDecoder
from cfa_ext.decoders.base import to_blocks, windows
from cfa_ext.design import LinearError
from cfa_ext.settings import DEFAULT_MINUTES, Settings
from cfa_ext.stepper import Loss, Schedule, Stage
from cfa_ext.whitened import K, WhitenedDecoder


@dataclass
class Job:
    """What a recipe works on. It replaces `camera.decoder` with the one that it trains."""

    settings: Settings
    camera: Camera
    pictures: ImageSet

    def cut(
        self, step: Tensor | int, count: int, size: tuple[int, int] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Patches and their noisy light; by default a block with its margins."""
        decoder, settings = self.camera.decoder, self.settings
        size = size or (
            decoder.block[0] + 2 * decoder.margin[0],
            decoder.block[1] + 2 * decoder.margin[1],
        )
        filters = self.camera.sensor.filters
        return self.pictures.cut(
            filters, step, settings.seed, (count, *size), settings.noise, float(settings.augment)
        )

    def errors(self, step: Tensor, alpha: Tensor, count: int) -> Tensor:
        """Each patch's summed squared error."""
        scene, light = self.cut(step, count)
        sensor, decoder = self.camera.sensor, self.camera.decoder
        sensor.alpha = alpha
        return (decoder(sensor.select(light)) - decoder.crop(scene)).square().sum((1, 2, 3))

    def examples(self, batches: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Mosaics through the hard tile and their targets, apart from those of any step."""
        for index in range(batches):
            scene, light = self.cut(-1 - index, 2048)
            with torch.no_grad():
                mosaic = self.camera.sensor.eval().select(light)
            self.camera.sensor.train()
            yield mosaic, self.camera.decoder.crop(scene)

    def stage(
        self,
        name: str,
        optimiser: torch.optim.Optimizer,
        loss: Loss,
        schedule: Schedule,
        steps: float,
        deadline: float,
    ) -> Stage:
        resident = self.pictures.pixels.device == self.camera.sensor.logits.device
        return Stage(name, optimiser, loss, schedule, steps, deadline, capturable=resident)


def paper(job: Job) -> Iterator[Stage]:
    """Section 4 of the paper. A smaller budget stops the schedule early; it does not hurry it."""
    camera, settings = job.camera, job.settings
    camera.decoder = PaperDecoder(camera.decoder.block).to(camera.sensor.logits.device)
    named = [(name, p) for name, p in camera.named_parameters() if p.requires_grad]
    groups = [
        {"params": [p for name, p in named if name.endswith("bias") == bias], "lr": rate}
        for bias, rate in ((False, 1e-3), (True, 2e-3))
    ]
    yield job.stage(
        "fit" if settings.tile else "joint",
        torch.optim.SGD(groups, momentum=0.9, fused=True),
        lambda step, alpha: job.errors(step, alpha, 128).mean() / 2,
        lambda step, _: (1.0 if step < 1_500_000 else 0.1, 1 + (2.5e-5 * step) ** 2),
        settings.steps or (1_600_000 if settings.tile else 1_500_000),
        60 * (settings.minutes or math.inf),
    )


def fast(job: Job) -> Iterator[Stage]:
    """Design the tile in closed form, refine it jointly with the decoder, then fit to it."""
    camera, settings = job.camera, job.settings
    sensor, block = camera.sensor, camera.decoder.block
    steps = settings.steps or math.inf
    seconds = math.inf if settings.steps else 60 * (settings.minutes or DEFAULT_MINUTES)
    if not settings.tile:
        yield from _design(job, seconds / 4)
    if settings.decoder == "linear":
        camera.decoder = _least_squares(job)
        return

    camera.decoder = decoder = WhitenedDecoder(block, job.examples(15))
    gating = [p for name, p in decoder.named_parameters() if name.startswith(("conv", "gates"))]

    def optimiser(*more: dict[str, object]) -> torch.optim.Optimizer:
        groups = [
            {"params": decoder.products.parameters(), "lr": K("LRP", 3e-4)},
            {"params": decoder.mix.parameters(), "lr": K("LRM", 3e-4)},
            {"params": gating, "lr": K("LRG", 4e-3)},
            *more,
        ]
        return torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)

    def loss(step: Tensor, alpha: Tensor) -> Tensor:
        e = job.errors(step, alpha, int(K("BATCH", 256)))
        power = K("POWER", 0.5)
        return (e + 192e-6).pow(power).mean() if power else (e + 192 * K("EPS", 2e-5)).log().mean()

    share = 0.0
    if not settings.tile:
        share = K("SHARE", 0.25)
        with torch.no_grad():
            best = sensor.logits.amax(0)
            sensor.logits.copy_((sensor.logits == best).float())
        yield job.stage(
            "joint",
            optimiser({"params": [sensor.logits], "lr": K("LRT", 1e-3)}),
            loss,
            lambda _, progress: (
                min(1, 0.02 + 10 * progress),
                K("A0", 5) * (30 / K("A0", 5)) ** progress,
            ),
            math.ceil(share * steps) if settings.steps else steps,
            share * 1.2 * seconds,
        )
        sensor.logits.requires_grad_(False)
    yield job.stage(
        "fit",
        optimiser(),
        loss,
        lambda _, progress: (_rise_and_fall(progress), 1.0),
        (1 - share) * steps // 1 if settings.steps else steps,
        seconds,
    )
    camera.decoder = decoder.folded()


def _rise_and_fall(progress: float) -> float:
    return min(0.02 + progress / 0.03, 1.0, (1 - progress) / K("DECAY", 0.6))


def _design(job: Job, deadline: float) -> Iterator[Stage]:
    """Find a tile through decoders that are solved for, not trained."""
    sensor, block = job.camera.sensor, job.camera.decoder.block
    noise = sum(job.settings.noise) / 2

    def judge(blocks: int) -> LinearError:
        scenes, _ = job.cut(-1000, 24_000, (blocks * block[0], blocks * block[1]))
        return LinearError(scenes, block, noise)

    def stage(name: str, loss: Loss, schedule: Schedule, steps: int, end: float) -> Stage:
        optimiser = torch.optim.Adam([sensor.logits], lr=0.05, betas=(0.9, 0.99), fused=True)
        return Stage(
            name, optimiser, loss, schedule, steps, end, capturable=False, has_decoder=False
        )

    # Equation 1, annealed. Some mixtures beat every single filter, so alpha must outrun the logits.
    narrow = judge(2)
    yield stage(
        "anneal",
        lambda _, alpha: narrow(sensor, alpha),
        lambda _, done: (1, 300**done),
        150,
        deadline / 3,
    )
    # Annealing commits all sites at once, and leaves single swaps that still gain.
    wide = judge(3)
    yield stage("swap", lambda *_: wide.sweep(sensor), lambda *_: (1, 1), 8, deadline)


def _least_squares(job: Job) -> LinearDecoder:
    decoder = LinearDecoder(job.camera.decoder.block).to(job.camera.sensor.logits.device)

    def rows(s: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        window = windows(to_blocks(s, decoder.block), 3).flatten(1)
        return nn.functional.pad(window, (0, 1), value=1), to_blocks(y, decoder.block).flatten(1)

    fit = closed_form.solve(*closed_form.moments(rows(s, y) for s, y in job.examples(100)))
    decoder.load_state_dict({"weight": fit[:, :-1], "bias": fit[:, -1]})
    return decoder


RECIPES = {"fast": fast, "paper": paper}
