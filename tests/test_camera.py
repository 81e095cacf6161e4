import copy
import math

import pytest
import torch
from torch.testing import assert_close

from cfa_ext import Sensor

from support import decibels, float64_reconstruction, photograph, random_camera


def test_a_tile_with_white_holds_thirds():
    scene = torch.tensor([0.9, 0.6, 0.3])[:, None, None].expand(3, 4, 4)
    mosaic = random_camera("cfz", proposals=1, features=1).capture(scene)
    assert_close(mosaic[0, :2, :3], torch.tensor([[0.2, 0.1, 0.6], [0.3, 0.2, 0.6]]))


@pytest.mark.parametrize(("pattern", "deviation"), [("bayer", 0.03), ("cfz", 0.01)])
def test_noise_is_in_the_sensors_units(pattern, deviation):
    camera, scene = random_camera(pattern, proposals=1, features=1), torch.full((3, 200, 200), 0.5)
    assert (camera.capture(scene, 0.01) - camera.capture(scene)).std() == pytest.approx(
        deviation, rel=0.02
    )


def test_a_sensor_learns_before_any_loss():
    sensor = Sensor(size=(2, 3))
    optimiser = torch.optim.Adam(sensor.parameters(), 0.2)
    assert sensor.entropy() == pytest.approx(math.log(4), abs=0.02)
    for step in range(40):
        sensor.alpha, scene = 1 + step / 4, torch.rand(8, 3, 6, 6)
        optimiser.zero_grad()
        (sensor(scene) - scene[:, 2:] / 3).square().mean().backward()
        optimiser.step()
    assert str(sensor.pattern) == "BBB/BBB"
    assert_close(sensor.eval()(scene), scene[:, 2:] / 3)
    assert_close(sensor(scene[0]), scene[0, 2:] / 3)


@pytest.mark.parametrize("precision", ["fast", "exact"])
def test_reconstruct_matches_the_twin_in_any_phase(device, precision):
    camera = random_camera("RGGB").to(device)
    mosaic = camera.capture(photograph("astronaut")[:, :127, :131], 0.01)[:, 1:]
    got = camera.reconstruct(mosaic, pattern="GBRG", precision=precision)
    assert got.shape == (3, 126, 131) and got.device.type == device.type
    assert decibels(got, float64_reconstruction(camera, mosaic[None], (1, 0))[0]) > (
        70 if precision == "fast" else 120
    )


@pytest.mark.parametrize("piece_blocks", [1, 6, 1024])
def test_pieces_leave_no_seams(device, piece_blocks, monkeypatch):
    camera = random_camera("cfz").to(device)
    monkeypatch.setattr(camera.decoder.fused, "run", lambda *_: None)
    monkeypatch.setattr(type(camera.decoder), "piece_blocks", piece_blocks)
    mosaic = torch.rand(3, 1, 21, 43)
    got = camera.reconstruct(mosaic, pattern="GWWR/WWWW/WWWW/BWWG")
    assert_close(
        got.cpu().double(), float64_reconstruction(camera, mosaic, (1, 1)), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("pattern", ["RGB", "RGBWRG/GBRGWB/" * 3, "RGBRG/BRGBR/GBRGB"])
def test_other_shapes_give_a_flat_scene_no_rim(device, pattern):
    camera = random_camera(pattern, proposals=5, features=12).to(device)
    scene = torch.tensor([0.8, 0.5, 0.2])[:, None, None].expand(3, 60, 60)
    whole = camera.reconstruct(camera.capture(scene))
    small = camera.reconstruct(camera.capture(scene[:, :13, :20]))
    assert_close(small, whole[:, :13, :20])
    height, width = camera.decoder.block
    assert_close(
        whole[:, :height, :width], whole[:, 2 * height : 3 * height, 2 * width : 3 * width]
    )


def test_readings_below_black_count_as_black(device):
    camera, mosaic = random_camera(offset=1e-8).to(device), torch.rand(1, 16, 16) - 0.1
    got = camera.reconstruct(mosaic)
    assert got.isfinite().all() and torch.equal(got, camera.reconstruct(mosaic.relu()))


def test_views_and_batches(device):
    camera = random_camera().to(device)
    mosaics = torch.rand(2, 1, 20, 31, device=device)
    for view in mosaics[..., 1:], mosaics.mT, mosaics.double():
        assert_close(camera.reconstruct(view), camera.reconstruct(view.contiguous().float()))
    assert_close(camera.reconstruct(mosaics[1]), camera.reconstruct(mosaics)[1])
    assert camera.reconstruct(mosaics[:0]).shape == (0, 3, 20, 31)


def test_changed_weights_are_repacked(device):
    camera, mosaic = random_camera().to(device), torch.rand(1, 1, 24, 24, device=device)
    optimiser = torch.optim.Adam(camera.decoder.parameters(), 1e-3, fused=True)

    def assert_current(camera):
        assert decibels(camera.reconstruct(mosaic), float64_reconstruction(camera, mosaic)) > 70

    camera.decoder(mosaic).sum().backward()
    assert_current(camera)
    optimiser.step()
    assert_current(camera)
    camera.load_state_dict(random_camera().state_dict())
    assert_current(camera)
    assert_current(copy.deepcopy(camera))


@pytest.mark.parametrize(
    ("mosaic", "message"),
    [
        (torch.full((1, 8, 8), 255.0), "255"),
        (torch.full((1, 8, 8), math.nan), "NaN"),
        (torch.full((1, 8, 8), math.inf), "Inf"),
        (torch.zeros(3, 8, 8), r"\(3, 8, 8\)"),
        (torch.zeros(1, 3, 8), "smaller than one tile"),
        (torch.zeros(1, 8, 8, dtype=torch.uint8), "floats"),
    ],
)
def test_bad_mosaics(device, mosaic, message):
    with pytest.raises(ValueError, match=message):
        random_camera("cfz").to(device).reconstruct(mosaic)
