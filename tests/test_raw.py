"""RAW files, made here as DNG, against LibRaw's own rendering."""

import sys

import cv2
import numpy as np
import pytest
import rawpy
import torch

from cfa_ext import Pattern, read_raw

from dng import BLACK, NEUTRAL, WHITE, write_dng
from support import cfa


def chart():
    """Patches of 64 pixels: colours, greys down to deep shadow, and a blown highlight."""
    patches = np.random.default_rng(0).uniform(0.25, 0.45, (3, 4, 3))
    patches[0] = np.array([0.004, 0.05, 0.5, 3])[:, None]
    return patches.repeat(64, 0).repeat(64, 1)


def test_levels(tmp_path):
    levels = np.zeros((32, 32, 3))
    levels[16:] = (8703 - BLACK) / (WHITE - BLACK) / NEUTRAL
    mosaic = read_raw(write_dng(tmp_path / "a.dng", levels)).mosaic
    assert mosaic[0, :16].unique().tolist() == [0] and mosaic[0, 16:].unique().tolist() == [0.5]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tile": "GRBG", "orientation": 6, "margins": (4, 10)},
        {"tile": "GBRG", "orientation": 8, "margins": (3, 5)},
        {"tile": "BGGR", "orientation": 3, "blacks": (1023, 1100, 1200, 1300)},
        {"orientation": 2},
        {"orientation": 7},
    ],
)
def test_a_photograph_matches_libraws(tmp_path, options):
    path = write_dng(tmp_path / "photo.DNG", chart(), **options)
    assert cfa("reconstruct", path, "--out", tmp_path / "photo.png") == 0
    got = cv2.imread(str(tmp_path / "photo.png"))[..., ::-1].astype(int)
    with rawpy.imread(str(path)) as raw:
        want = raw.postprocess(use_camera_wb=True, no_auto_bright=True, gamma=(2.4, 12.92))
    assert got.shape == want.shape
    centres = got[32::64, 32::64]
    assert np.abs(centres - want[32::64, 32::64]).max() <= 3
    assert (centres.min(2) == 255).sum() == 1  # the highlight is white
    assert (np.ptp(centres, axis=2) <= 3).sum() >= 4  # and the greys are neutral


def test_a_camera_folder_has_jpegs_and_bad_files_too(tmp_path, capsys):
    (card := tmp_path / "card").mkdir()
    write_dng(card / "a.dng", chart())
    cv2.imwrite(str(card / "a.JPG"), np.uint8(60 * chart()))
    (card / "b.nef").write_bytes(b"not a photograph" * 100)
    write_dng(card / "c.dng", chart(), "xtrans", blacks=(BLACK,) * 4)
    assert cfa("reconstruct", card, "--out", tmp_path / "out") == 1
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["a.png"]
    damaged, unknown = capsys.readouterr().err.splitlines()
    assert "b.nef as a RAW file" in damaged
    assert f"cfa train DATA --pattern {Pattern.parse('xtrans')}" in unknown


def test_another_tile_takes_a_model_trained_for_it(pictures, tmp_path, quick):
    options = "--pattern", "xtrans", "--decoder", "linear"
    assert cfa("train", pictures, "--out", tmp_path / "run", *options) == 0
    results = []
    for tile, model in ("xtrans", tmp_path / "run"), ("RGGB", "bayer-conv"):
        path = write_dng(tmp_path / "a.dng", chart(), tile)
        assert cfa("reconstruct", path, "--model", model, "--out", tmp_path / "a.png") == 0
        results.append(torch.from_numpy(cv2.imread(str(tmp_path / "a.png"))[96::64, 32::64]).int())
    assert (results[0] - results[1]).abs().max() <= 4


def test_without_the_extra_the_message_names_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "rawpy", None)
    with pytest.raises(ValueError, match="pip install rawpy"):
        read_raw(tmp_path / "a.dng")
