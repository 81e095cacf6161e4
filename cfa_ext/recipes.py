"""The two ways to train: each yields its stages in turn, preparing the camera between them."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn

from cfa_ext import closed_form, kernels
from cfa_ext.decoders import ConvDecoder, Decoder, LinearDecoder, PaperDecoder
from cfa_ext.decoders.base import as_rows
from cfa_ext.design import LinearError
from cfa_ext.job import Job
from cfa_ext.muon import Muon
from cfa_ext.sensor import Sensor
from cfa_ext.settings import DEFAULT_MINUTES
from cfa_ext.stepper import Loss, Stage
from cfa_ext.whitened import WhitenedDecoder

# Given longer than this, the logits outrun alpha and the decoder comes to lean on soft mixtures.
JOINT_STEPS = 375
DESIGN_PATCHES, ANNEAL_STEPS, SWEEPS = 18_000, 120, 6
FIT_BATCHES, START_BATCHES = 100, 15  # for least squares: as a decoder, and as the proposals' start

Optimise = Callable[[], list[torch.optim.Optimizer]]


def paper(job: Job) -> Iterator[Stage]:
    """Section 4 of the paper. A smaller budget stops the schedule early; it does not hurry it."""
    camera, settings = job.camera, job.settings
    camera.decoder = PaperDecoder(**camera.decoder.options).to(job.device)
    named = [(name, p) for name, p in camera.named_parameters() if p.requires_grad]
    groups = [
        {"params": [p for name, p in named if name.endswith("bias") == bias], "lr": rate}
        for bias, rate in ((False, 1e-3), (True, 2e-3))
    ]
    yield Stage(
        "fit" if settings.tile else "joint",
        [torch.optim.SGD(groups, momentum=0.9, fused=True)],
        lambda step, alpha: job.errors(step, alpha, 128).square().sum((1, 2, 3)).mean() / 2,
        lambda step, _: (1.0 if step < 1_500_000 else 0.1, 1 + (2.5e-5 * step) ** 2),
        settings.steps or (1_600_000 if settings.tile else 1_500_000),
        60 * (settings.minutes or math.inf),
        capturable=job.capturable,
    )


def fast(job: Job) -> Iterator[Stage]:
    """Design the tile in closed form, refine it jointly with the decoder, then fit to it."""
    camera, settings = job.camera, job.settings
    sensor = camera.sensor
    steps: float = settings.steps or math.inf
    seconds = math.inf if settings.steps else 60 * (settings.minutes or DEFAULT_MINUTES)
    if not settings.tile:
        yield from _design(job, seconds if settings.decoder == "linear" else seconds / 4)
    if settings.decoder == "linear":
        camera.decoder = _least_squares(job, LinearDecoder(**camera.decoder.options).to(job.device))
        return

    optimise, loss = (_start_paper if settings.decoder == "paper" else _start_conv)(job)
    if not settings.tile:
        sensor.commit(sensor.choice())  # with alpha at 5, a site starts 98% committed
        joint_steps = math.ceil(min(JOINT_STEPS, steps / 5))
        yield Stage(
            "joint",
            [*optimise(), _adam((2e-3, [sensor.logits]))],
            loss,
            lambda _, done: (min(1, 0.02 + 10 * done), 5 * 8**done),
            joint_steps,
            0.4 * seconds,
            job.capturable,
        )
        sensor.freeze()
        if isinstance(camera.decoder, ConvDecoder):
            _follow_tile(job, camera.decoder)
        steps -= joint_steps
    yield Stage("fit", optimise(), loss, _rise_hold_fall, steps, seconds, job.capturable)
    if isinstance(camera.decoder, WhitenedDecoder):
        camera.decoder = camera.decoder.folded()


def _rise_hold_fall(_: int, done: float) -> tuple[float, float]:
    return min(0.02 + done / 0.03, 1.0, (1 - done) / 0.7), 1.0


def _design(job: Job, deadline: float) -> Iterator[Stage]:
    """Find a tile through decoders that are solved for, not trained."""
    sensor = job.camera.sensor
    block = Decoder.block_for(sensor.period)

    def judge(margin: int) -> LinearError:
        size = block[0] + 2 * min(margin, block[0]), block[1] + 2 * min(margin, block[1])
        parts = math.ceil(sensor.optics.channels / 32)  # many bands at once would fill the memory
        scenes = (job.cut(-1000 - i, DESIGN_PATCHES // parts, size)[0] for i in range(parts))
        return LinearError(scenes, sensor, block, sum(job.settings.noise) / 2)

    def soft_error(_: Tensor, alpha: Tensor) -> Tensor:
        sensor.alpha = alpha
        return narrow()

    stage = functools.partial(Stage, capturable=False, has_decoder=False)
    # A hurried annealing would leave the swaps a random tile, which they turn nearly all white.
    narrow, optimisers = judge(4), [_adam((0.05, [sensor.logits]))]
    yield stage(
        "anneal",
        optimisers,
        soft_error,
        lambda _, done: (1, 30**done),
        ANNEAL_STEPS,
        deadline / 2,
        least_steps=ANNEAL_STEPS // 3,
    )
    # Annealing commits all sites at once, and leaves single swaps that still gain.
    wide, sensor.alpha = judge(8), math.inf
    yield stage("swap", [], lambda *_: wide.sweep(), lambda *_: (1, 1), SWEEPS, deadline)


def _adam(*groups: tuple[float, Iterable[Tensor]]) -> torch.optim.Optimizer:
    by_rate = [{"lr": rate, "params": list(parameters)} for rate, parameters in groups]
    return torch.optim.Adam(by_rate, betas=(0.9, 0.99), eps=1e-9, fused=True)


def _root_error(error: Tensor) -> Tensor:
    """The mean of the patches' RMS errors: squared error would let a few hard patches rule."""
    return (error.square().mean((1, 2, 3)) + 1e-6).sqrt().mean()


def _start_paper(job: Job) -> tuple[Optimise, Loss]:
    blank = job.camera.decoder
    decoder = job.camera.decoder = WhitenedDecoder(blank, job.examples(blank, START_BATCHES))

    proposing = [*decoder.products.parameters(), *decoder.mix.parameters()]
    gating = [p for name, p in decoder.named_parameters() if name.startswith(("conv", "gates"))]
    return (
        lambda: [_adam((2e-4, proposing), (4e-3, gating))],
        lambda step, alpha: _root_error(job.errors(step, alpha, 256)),
    )


def _start_conv(job: Job) -> tuple[Optimise, Loss]:
    camera, sensor, block = job.camera, job.camera.sensor, job.camera.decoder.block
    outputs, strongest = sensor.optics.outputs, _target_responses(sensor).abs().max().item()
    decoder = ConvDecoder(
        block, depth=job.settings.depth, outputs=outputs, strongest=strongest, clips=sensor.clips
    )
    camera.decoder = decoder.to(job.device)
    _follow_tile(job, decoder)
    short = kernels.short_float(job.device)

    def optimise() -> list[torch.optim.Optimizer]:
        weights, rate = [layer.weight for layer in decoder.layers], 2e-3
        muon = Muon(weights, rate, decay=0.03, momentum=0.92)
        return [muon, _adam((rate / 2, [layer.bias for layer in decoder.layers]))]

    return optimise, lambda step, alpha: _root_error(job.errors(step, alpha, 16, dtype=short))


def _target_responses(sensor: Sensor) -> Tensor:
    """By filter. The conv decoder predicts readings from its estimate, which is of the target."""
    if sensor.projection is None:
        return sensor.filters
    return sensor.filters @ sensor.projection.cpu().pinverse().to(sensor.filters)


def _follow_tile(job: Job, decoder: ConvDecoder) -> None:
    """Sets the parts that are solved for and not trained, unless they fit the hard tile already."""
    sensor = job.camera.sensor
    repeats = (side // period for side, period in zip(decoder.block, sensor.period, strict=True))
    responses = _target_responses(sensor)[sensor.sites()].permute(2, 0, 1).repeat(1, *repeats)
    if not torch.equal(decoder.responses, responses):
        decoder.responses.copy_(responses)
        # Where the block doubles an odd tile, one fit serves its parts, at a 16th of the work.
        sides = zip(decoder.block, LinearDecoder.block_for(sensor.period), strict=True)
        height, width = (min(pair) for pair in sides)
        part = LinearDecoder((height, width), decoder.outputs).to(job.device)
        decoder.linear.repeat(_least_squares(job, part))


def _least_squares(job: Job, decoder: LinearDecoder) -> LinearDecoder:
    rows = (as_rows(s, y, decoder.block) for s, y in job.examples(decoder, FIT_BATCHES))
    with_ones = ((nn.functional.pad(x, (0, 1), value=1), y) for x, y in rows)
    fit = closed_form.solve(*closed_form.moments(with_ones))
    decoder.load_state_dict({"weight": fit[:, :-1], "bias": fit[:, -1]})
    return decoder


RECIPES = {"fast": fast, "paper": paper}
