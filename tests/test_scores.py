import json

import pytest
import torch

from cfa_ext.scores import Score


def test_a_uniform_error_of_a_tenth_is_twenty_decibels():
    score, scene = Score(), torch.full((3, 80, 152), 0.5)
    estimate = scene + 0.1
    estimate[:, :8] = estimate[:, :, -8:] = 0  # the border does not count
    score.add(estimate, scene)
    expected = {"q25": 20, "q50": 20, "q75": 20, "mean_psnr": 20, "pictures": 1, "patches": 2}
    assert score.summary() == pytest.approx(expected, abs=1e-3)


def test_quantiles_pool_patches_and_the_mean_is_over_pictures():
    score = Score()
    for width, error in (80, 0.1), (8 + 3 * 64 + 8, 0.01):
        score.add(torch.full((3, 80, width), error), torch.zeros(3, 80, width))
    summary = score.summary()
    assert (summary["q25"], summary["q50"], summary["mean_psnr"]) == pytest.approx(
        (35, 40, 30), abs=1e-3
    )


def test_a_perfect_picture_stays_finite_and_overshoot_is_clipped():
    score = Score()
    score.add(torch.full((3, 80, 80), 1.5), torch.ones(3, 80, 80))
    assert json.loads(json.dumps(score.summary(), allow_nan=False))["q50"] == 100
