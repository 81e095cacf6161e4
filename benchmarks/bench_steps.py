"""A training step of each recipe, data and update included, against the same step on the twins."""

import functools

import torch
from torch._inductor import config as inductor

from cfa_ext import recipes
from cfa_ext.job import Job
from cfa_ext.settings import Settings
from cfa_ext.stepper import Stepper
from cfa_ext.train import blank_camera

from harness import Bench, twins


def steps(b: Bench) -> None:
    pictures, gpu = b.pictures().to(b.device), b.device.type == "cuda"
    # Folded into an index, the twin's 32-bit hash constants overflow in torch 2.11's Triton code.
    inductor.constant_and_index_propagation = False
    # The stepper allows TF32; the compiler may read this older switch, which must agree.
    torch.backends.cuda.matmul.allow_tf32 = True
    count = 1 if b.quick else 200 if gpu else 10

    def stepping(settings: Settings, graphed: bool, compiled: bool = False):
        job = Job(settings, blank_camera(settings).to(b.device), pictures)
        stage = next(recipes.RECIPES[settings.recipe](job))
        stage.capturable = graphed
        if compiled:
            stage.loss = b.compile(stage.loss)
        return functools.partial(Stepper(stage, 0, b.device, job.ranks).run, [(0.1, 2.0)] * count)

    for name, settings in {
        "paper recipe": Settings(recipe="paper"),
        "fast recipe": Settings("chakrabarti"),
        "conv decoder": Settings("bayer", "conv"),
    }.items():
        torch.compiler.reset()
        rivals = {"eager": stepping(settings, False)}
        if gpu:
            rivals["compiled and graphed"] = stepping(settings, True, True)
        rivals = {key: twins()(call) for key, call in rivals.items()}
        b.versus(f"training step, {name}", stepping(settings, True), rivals, count)
