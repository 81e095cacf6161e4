"""The shipped models, on a photograph that they were not trained on."""

import pytest
import torch

import cfa_ext
from cfa_ext.loading import SHIPPED

from support import decibels, photograph

pytestmark = pytest.mark.filterwarnings("error:this model runs in float32")


def score(name, scene, noise, device="cpu"):
    camera = cfa_ext.load(name, device)
    mosaic = camera.capture(scene, noise)
    fast = camera.reconstruct(mosaic)
    assert decibels(fast, camera.reconstruct(mosaic, precision="exact")) >= 70
    return decibels(fast, scene)


def test_the_four_fit_in_twelve_megabytes():
    assert set(SHIPPED) == {"learned", "learned-conv", "bayer-conv", "bayer-clean"}
    assert sum(path.stat().st_size for path in SHIPPED.values()) <= 12e6
    assert cfa_ext.load("learned").pattern == cfa_ext.load("learned-conv").pattern


def test_the_learned_tile_wins_in_noise(device):
    bayer, learned, conv = (
        score(name, photograph("chelsea"), 0.01, device)
        for name in ("bayer-conv", "learned", "learned-conv")
    )
    assert 34.5 < bayer < min(learned, conv)


def test_the_clean_model_is_the_best_without_noise(device):
    scene = photograph("chelsea")
    assert score("bayer-clean", scene, 0, device) > score("bayer-conv", scene, 0, device) > 39


@pytest.mark.parametrize("name", SHIPPED)
def test_saturated_colours(name):
    for colour in torch.cat([torch.eye(3), 1 - torch.eye(3)]):
        assert score(name, 0.8 * colour[:, None, None].expand(3, 32, 32), 0) > 30
