import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from cfa_ext import Camera, Optics, Pattern, Sensor, kernels, load, scores
from cfa_ext.camera import full_scale
from cfa_ext.data import ImageSet
from cfa_ext.decoders import ConvDecoder, LinearDecoder
from cfa_ext.decoders.base import Framing
from cfa_ext.scenes import read_scenes
from cfa_ext.settings import Settings
from cfa_ext.sources import find_images
from cfa_ext.train import Trainer

from support import decibels


def random_conv(pattern, outputs=3, channels=8, **options):
    sensor = Sensor(pattern, optics=Optics(target=[(0.2, 0.5, 0.3)] * outputs))
    block = ConvDecoder.block_for(sensor.period)
    decoder = ConvDecoder(block, channels, outputs=outputs, **options)
    with torch.no_grad():
        decoder.linear.weight.normal_(std=0.01)
        decoder.linear.bias.normal_(0.5, 0.02)
        decoder.responses.uniform_(0, 0.1)
        decoder.head.weight.normal_(std=0.02)
        for layer in decoder.layers:
            layer.bias.normal_(std=0.1)
    return Camera(sensor, decoder).eval()


def in_pieces(camera, mosaic, shift=(0, 0)):
    framing = Framing(camera.pattern.period, shift, full_scale(camera.sensor))
    with torch.no_grad():
        return camera.decoder.in_pieces(camera.decoder, mosaic, framing)


@pytest.mark.filterwarnings("error:this model runs in float32")
@given(
    st.sampled_from(["bayer", "RGB", "xtrans", "RGBWR/GBWRG/BWRGB"]),
    st.sampled_from([(1, 6, 7), (2, 45, 67), (1, 9, 1101), (1, 203, 10)]),
    st.sampled_from([(3, 48, 4), (3, 8, 0), (1, 20, 1), (13, 50, 2)]),
    st.integers(0, 5),
    st.booleans(),
)
def test_the_kernel_matches_the_network(backend, pattern, shape, sizes, shift, clips):
    camera = random_conv(pattern, *sizes[:2], depth=sizes[2], clips=clips).to(backend)
    camera.decoder.responses[0, 0, 0] = 2.5  # a site that saturates
    camera.decoder.strongest = 2.5
    mosaic = torch.rand(shape[0], 1, *shape[1:], device=backend)
    tile = Pattern(tuple((row * 7)[shift:][: len(row)] for row in camera.pattern.rows))
    want = in_pieces(camera, mosaic, camera.pattern.shift_to(tile))
    assert ((want > 0) & (want < 1)).float().mean() > 0.8
    assert_close(camera.reconstruct(mosaic, tile, "exact"), want, atol=2e-5, rtol=0)
    fast = camera.reconstruct(mosaic, tile)
    assert decibels(fast, want) > 70 and (fast - want).abs().max() < 3e-3


def test_the_result_depends_on_neither_threads_nor_earlier_frames(request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    camera, mosaic = random_conv("bayer"), torch.rand(1, 150, 591)
    results = []
    for threads in 1, 3:
        torch.set_num_threads(threads)
        results.append(camera.reconstruct(mosaic))
        random_conv("xtrans", 5).reconstruct(torch.rand(1, 99, 700))
    assert torch.equal(*results)


@pytest.mark.parametrize("pattern", ["bayer", "RGB", "RGBWR/GBWRG/BWRGB"])
def test_pieces_leave_no_seams(device, pattern, monkeypatch):
    camera, mosaic = random_conv(pattern).to(device), torch.rand(2, 1, 45, 67, device=device)
    whole = in_pieces(camera, mosaic)
    monkeypatch.setattr(ConvDecoder, "piece_blocks", 4)
    assert whole.shape == (2, 3, 45, 67) and whole.std() > 0.02
    assert_close(in_pieces(camera, mosaic), whole, atol=2e-6, rtol=0)


@given(*[st.integers(1, 5)] * 2, *[st.integers(1, 3)] * 3)
def test_a_repeated_linear_decoder_gives_what_its_part_does(rows, columns, down, across, outputs):
    part = LinearDecoder((rows, columns), outputs)
    whole = LinearDecoder((down * rows, across * columns), outputs)
    with torch.no_grad():
        part.weight.normal_(std=0.1), part.bias.normal_()
        whole.repeat(part)
        s = torch.rand(2, 1, 4 * down * rows, 5 * across * columns)
        assert_close(
            whole(s), whole.crop(torch.nn.functional.pad(part(s), [columns] * 2 + [rows] * 2))
        )


def test_an_odd_tile_starts_from_the_linear_decoder(pictures, device, quick):
    data, tile = ImageSet.read(find_images(pictures), None, (64, 64)), "RGBWGRB/GBWRBGW"
    conv, linear = (
        Trainer(Settings(tile, decoder, steps=1), data, device=device).run().decoder
        for decoder in ("conv", "linear")
    )
    assert (conv.block, linear.block) == ((8, 14), (8, 7))
    s = torch.rand(1, 1, 24, 42, device=device)
    assert_close(conv.linear(s), linear(s)[..., 7:-7])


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
