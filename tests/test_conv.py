import pytest
import torch
from torch.testing import assert_close

from cfa_ext import Camera, Sensor, kernels, load, scores
from cfa_ext.data import ImageSet
from cfa_ext.decoders import ConvDecoder
from cfa_ext.scenes import read_scenes
from cfa_ext.settings import Settings
from cfa_ext.sources import find_images
from cfa_ext.train import Trainer

from support import decibels


def random_conv(pattern):
    sensor = Sensor(pattern)
    decoder = ConvDecoder(ConvDecoder.block_for(sensor.period), channels=8)
    with torch.no_grad():
        decoder.linear.weight.normal_(std=0.01)
        decoder.linear.bias.fill_(0.5)
        decoder.responses.uniform_(0, 0.1)
        decoder.head.weight.normal_(std=0.05)
    return Camera(sensor, decoder).eval()


@pytest.mark.parametrize("pattern", ["bayer", "RGB", "RGBWR/GBWRG/BWRGB"])
def test_pieces_leave_no_seams(device, pattern, monkeypatch):
    camera, mosaic = random_conv(pattern).to(device), torch.rand(2, 1, 45, 67)
    whole = camera.reconstruct(mosaic, precision="exact")
    monkeypatch.setattr(ConvDecoder, "piece_blocks", 4)
    assert whole.shape == (2, 3, 45, 67) and whole.std() > 0.02
    assert_close(camera.reconstruct(mosaic, precision="exact"), whole, atol=2e-6, rtol=0)


@pytest.mark.parametrize("pattern", ["bayer", "learn"])
def test_one_model_beats_linear_over_a_range_of_noise(pictures, tmp_path, device, pattern):
    paths = find_images(pictures)
    data = ImageSet.read(paths, None, (64, 64))
    conv = Trainer(Settings(pattern, "conv", noise=(0, 0.04), steps=120), data, device=device).run()
    linear = Trainer(
        Settings(str(conv.pattern), "linear", noise=(0, 0.04)), data, device=device
    ).run()
    conv.save(tmp_path / "m.safetensors")
    conv = load(tmp_path / "m.safetensors", device)
    for noise in 0.0, 0.04:
        trials = [scores.Trial("", camera, noise) for camera in (conv, linear)]
        ours, baseline = scores.evaluate(trials, read_scenes(paths, None))
        assert ours["mean_psnr"] > baseline["mean_psnr"] + 0.3


def test_fast_keeps_the_precision_rule_or_runs_exact(device, recwarn):
    camera, mosaic = random_conv("bayer").to(device), torch.rand(1, 40, 40)
    for gain in 0.1, 1000:
        with torch.no_grad():
            camera.decoder.head.weight.mul_(gain)
        assert (
            decibels(camera.reconstruct(mosaic), camera.reconstruct(mosaic, precision="exact"))
            >= 70
        )
    assert len(recwarn) == (device.type == "cuda" or bool(kernels.layout(device, True)))
