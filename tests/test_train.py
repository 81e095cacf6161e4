import math
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from cfa_ext import Limits, Optics, Sensor, ops, recipes, reference, scores, store, write_image
from cfa_ext.data import ImageSet
from cfa_ext.design import LinearError
from cfa_ext.job import Job
from cfa_ext.muon import Muon
from cfa_ext.ranks import Ranks
from cfa_ext.scenes import read_scenes
from cfa_ext.settings import Settings
from cfa_ext.sources import find_images
from cfa_ext.stepper import Stepper
from cfa_ext.train import Trainer, blank_camera


@pytest.fixture(scope="module")
def data(pictures):
    return ImageSet.read(find_images(pictures), None, (24, 24))


def median(camera, pictures):
    return scores.evaluate(
        [scores.Trial("", camera, 0.01)], read_scenes(find_images(pictures), None)
    )[0]["q50"]


def first_stage(settings, data, device):
    torch.manual_seed(0)
    job = Job(settings, blank_camera(settings).to(device), data.to(device))
    return job, next(recipes.RECIPES[settings.recipe](job))


def test_the_fast_recipe_beats_linear_and_its_tile_beats_bayer(data, pictures, device):
    linear = Trainer(Settings("bayer", "linear"), data, device=device).run()
    bayer = Trainer(Settings("bayer", steps=250), data, device=device).run()
    trainer = Trainer(Settings(steps=250), data, device=device)
    learned = trainer.run()
    assert (
        median(linear, pictures) + 0.2 < median(bayer, pictures) < median(learned, pictures) - 0.5
    )
    history = trainer.at.history
    assert list(dict.fromkeys(h["stage"] for h in history)) == [
        "anneal",
        "swap",
        "joint",
        "fit",
        "final",
    ]
    assert [h["entropy"] for h in history if h["stage"] == "joint"][-1] < 0.05
    assert history[0]["entropy"] > 1.3 and history[-1]["entropy"] == 0
    assert history[-1]["pattern"] == str(learned.pattern) and learned.trained["steps"] == 250
    # Folding the whitening into the weights changes nothing.
    assert history[-1]["validation"] == pytest.approx(history[-2]["validation"], abs=0.005)


def test_the_papers_recipe_is_as_published(data):
    job, stage = first_stage(Settings(recipe="paper"), data, torch.device("cpu"))
    decoder = job.camera.decoder
    assert stage.steps == 1_500_000 and stage.schedule(400_000, 0.9) == pytest.approx((1, 101))
    assert [(g["lr"], g["momentum"], len(g["params"])) for g in stage.groups] == [
        (1e-3, 0.9, 7),
        (2e-3, 0.9, 5),
    ]
    deviations = [
        t.std().item()
        for t in (job.camera.sensor.logits, decoder.products.weight, decoder.conv2.weight)
    ]
    assert deviations == pytest.approx([0.1, 0.001, 512**-0.5], rel=0.1)
    assert (decoder.offset, decoder.normalise, decoder.gates.bias.abs().max()) == (1e-8, False, 0)
    scene, light = job.cut(7, 128, (24, 24))
    error = (
        decoder(reference.mosaic_sample(light, job.camera.sensor.logits, 2.0))
        - scene[..., 8:16, 8:16]
    )
    assert_close(stage.loss(torch.tensor(7), torch.tensor(2.0)), error.square().sum() / 256)
    _, fixed = first_stage(Settings("cfz", recipe="paper"), data, torch.device("cpu"))
    assert fixed.steps == 1_600_000 and fixed.schedule(1_500_000, 0)[0] == 0.1


@pytest.mark.parametrize(
    "settings",
    [Settings(recipe="paper"), Settings("bayer", steps=12), Settings("bayer", "conv", steps=12)],
    ids=["paper", "fast", "conv"],
)
def test_the_stepper_follows_the_loss_curve_of_a_plain_step_on_the_twins(
    data, device, settings, monkeypatch, quick
):
    """On a GPU, all but the first three of its steps are replays of a graph."""
    schedule = [(1 - step / 20, 1.0 + step) for step in range(12)]
    _, stage = first_stage(settings, data, device)
    stepper = Stepper(stage, 0, device, Ranks())
    ours = [stepper.run([row]) for row in schedule]
    assert (stepper.graph is not None) == (device.type == "cuda")

    _, stage = first_stage(settings, data, device)
    for name in "mosaic_sample", "dense", "convolve", "gate_sum", "cut_patches":
        monkeypatch.setattr(ops, name, getattr(reference, name))
    plain, rates = [], [group["lr"] for group in stage.groups]
    for step, (factor, alpha) in enumerate(schedule):
        for group, rate in zip(stage.groups, rates, strict=True):
            group["lr"] = factor * rate
        loss = stage.loss(torch.tensor(step, device=device), alpha)
        loss.backward()
        for optimiser in stage.optimisers:
            optimiser.step()
            optimiser.zero_grad()
        plain.append(loss.item())
    assert ours == pytest.approx(plain, rel=5e-3)


def test_a_sweep_tracks_the_error_that_solving_again_gives(data):
    sensor = Sensor(size=(4, 2))
    judge = LinearError(data.cut(sensor, 0, 0, (3000, 12, 12))[:1], sensor.eval(), (4, 4), 0.01)
    before = judge().item()
    tracked = judge.sweep().item()
    assert tracked == pytest.approx(judge().item(), abs=1e-6)
    assert tracked < before - 0.05


@pytest.mark.parametrize(
    "settings", [Settings(steps=16), Settings(recipe="paper", steps=16)], ids=["fast", "paper"]
)
def test_a_run_stopped_in_every_stage_ends_bit_identical(data, tmp_path, settings, quick):
    want = Trainer(settings, data).run()
    stopped = set()
    while True:
        trainer = Trainer(settings, data, checkpoint=tmp_path / "checkpoint")

        def stop_once(stage, done, _, trainer=trainer):
            trainer.stop = stage not in stopped and 0.3 < done < 1
            stopped.update([stage] * trainer.stop)

        try:
            got = trainer.run(stop_once)
            break
        except KeyboardInterrupt:
            continue
    assert len(stopped) == (4 if settings.recipe == "fast" else 1)
    assert_close(got.state_dict(), want.state_dict(), atol=0, rtol=0)
    with pytest.raises(ValueError, match="other seed"):
        Trainer(replace(settings, seed=1), data, checkpoint=tmp_path / "checkpoint").run()


def test_a_diverging_run_keeps_its_last_checkpoint(data, tmp_path, monkeypatch):
    monkeypatch.setattr("cfa_ext.train.CHECKPOINT_SECONDS", 0)
    trainer = Trainer(
        Settings("bayer", recipe="paper", steps=60), data, checkpoint=tmp_path / "checkpoint"
    )

    def sabotage(_, done, __):
        if done > 0.3:
            trainer.camera.decoder.products.weight.data.fill_(math.nan)

    with pytest.raises(ArithmeticError, match="diverged"):
        trainer.run(sabotage)
    assert all(
        t.isfinite().all() for t in store.read(tmp_path / "checkpoint", "checkpoint")[1].values()
    )


@pytest.mark.parametrize("pattern", ["RW/WB", "RGB"])
def test_other_tiles_train(data, pictures, pattern):
    assert median(Trainer(Settings(pattern, steps=5), data).run(), pictures) > 27


def test_a_tile_is_learned_on_a_flat_chart_without_noise(tmp_path):
    chart = torch.zeros(3, 96, 96)
    chart[:, ::8], chart[0, 20:60, 30:70], chart[:, 70:, :40] = 1, 1, 1
    write_image(tmp_path / "chart.png", chart)
    data = ImageSet.read([tmp_path / "chart.png"], None, (24, 24))
    camera = Trainer(Settings(decoder="linear", noise=(0, 0)), data).run()
    assert (camera.reconstruct(camera.capture(chart)) - chart).abs().mean() < 0.03


def test_augmenting_grows_with_its_strength(data):
    def patches(augment):
        settings = Settings(augment=augment)
        return Job(settings, blank_camera(settings), data).cut(0, 64, (8, 8))[0]

    plain, half, full = patches(0), patches(0.5), patches(True)
    assert 0.5 < (half - plain).norm() / (full - plain).norm() < 0.8


def test_two_filters_cannot_give_three_colours(data):
    with pytest.raises(ValueError, match="cannot recover three colours"):
        Trainer(Settings("RW/WW"), data).run()


@pytest.mark.parametrize(
    ("version", "options"),
    [
        (1, {}),
        (2, {"size": (4, 6), "limits": Limits(counts=["W=:5"]), "optics": Optics(exposure=2)}),
    ],
)
def test_a_checkpoint_of_every_format_still_resumes(tmp_path, version, options):
    pixels = (torch.arange(32 * 32 * 3) ** 2 % 65521).to(torch.uint16)
    data = ImageSet(pixels, torch.tensor([[0, 32, 32]]), [], Counter())
    stored = Path(__file__).parent / f"stored/format{version}-checkpoint.safetensors"
    settings = Settings(decoder="linear", steps=1, **options)
    trainer = Trainer(settings, data, checkpoint=Path(shutil.copy(stored, tmp_path)))
    saved, first = store.read(stored, "checkpoint")[0]["position"]["step"], []
    trainer.run(lambda *_: first.append(trainer.at.step))
    assert first[0] == saved + 1 > 20 and trainer.at.history[-1]["stage"] == "final"


def test_muon_moves_as_torchs_does():
    shapes = (6, 20), (6, 20), (12, 5)
    ours, theirs = ([torch.ones(s, requires_grad=True) for s in shapes] for _ in range(2))
    optimisers = (
        Muon(ours, 0.1, decay=0.3, momentum=0.9),
        torch.optim.Muon(theirs, 0.1, 0.3, 0.9, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = b.grad = torch.randn_like(a)
        for optimiser in optimisers:
            optimiser.step()
    torch.testing.assert_close(ours, theirs, atol=3e-3, rtol=0)  # theirs is in bfloat16
    assert optimisers[0].state[ours[0]].keys() == optimisers[1].state[theirs[0]].keys()


def test_the_conv_decoder_follows_a_site_that_the_joint_stage_changes(data, quick):
    settings = Settings(decoder="conv", size=(2, 2), steps=10)
    job = Job(settings, blank_camera(settings), data)
    stages, sensor = recipes.fast(job), job.camera.sensor
    next(stage for stage in stages if stage.name == "joint")
    before = job.camera.decoder.linear.weight.clone()
    sensor.commit((sensor.choice() + 1) % 4)
    assert next(stages).name == "fit"
    assert_close(job.camera.decoder.responses[:, :2, :2], sensor.responses())
    assert not torch.equal(job.camera.decoder.linear.weight, before)


def test_a_tile_is_judged_alike_on_patches_in_parts(data):
    sensor = Sensor(size=(4, 4))
    scenes, _ = data.cut(sensor, 0, 0, (3000, 12, 12))
    assert_close(*(LinearError(scenes.chunk(n), sensor, (4, 4), 0.01)() for n in (1, 3)))


def test_a_stop_during_set_up_keeps_the_designed_tile(data, tmp_path, quick, monkeypatch):
    settings, file = Settings(decoder="linear", size=(2, 2), steps=1), tmp_path / "checkpoint"
    trainer = Trainer(settings, data, checkpoint=file)
    least_squares = recipes._least_squares

    def stopped(*arguments):
        trainer.stop = True
        return least_squares(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(recipes, "_least_squares", stopped)
        trainer.run()
    assert store.read(file, "checkpoint")[0]["position"]["step"] == trainer.at.step > 0
    resumed, whole = (Trainer(settings, data, checkpoint=path).run() for path in (file, None))
    assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)
