import json

import cv2
import numpy as np
import pytest
import tifffile
import torch
from torch.testing import assert_close

from cfa_ext import Sensor, load, read_image, read_optics, write_image
from cfa_ext.sources import find_images

from support import cfa, cube, decibels

VALUES = np.random.default_rng(0).integers(0, 65536, (20, 24, 12), np.uint16)
PLANES = VALUES.transpose(2, 0, 1)


def write_bands(folder, name="band{}.png"):
    folder.mkdir()
    for index, plane in enumerate(PLANES, 1):
        cv2.imwrite(str(folder / name.format(index)), plane)
    cv2.imwrite(str(folder / "preview.png"), VALUES[..., :3])


def write_pages(path):
    for plane in PLANES:
        tifffile.imwrite(path, plane, append=True)


WRITERS = {
    "last.npy": lambda path: np.save(path, VALUES),
    "first.npy": lambda path: np.save(path, PLANES / 65535),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(VALUES.astype(">u2"))),
    "pages.tif": write_pages,
    "shaped.tif": lambda path: tifffile.imwrite(path, VALUES),
    "samples.tif": lambda path: tifffile.imwrite(path, VALUES, photometric=1, planarconfig=1),
    "planar.tif": lambda path: tifffile.imwrite(path, PLANES, photometric=1, planarconfig=2),
    "unpadded": write_bands,
    "by wavelength": lambda path: write_bands(path, "Scene 2_4{:02}nm.PNG"),
    "bare": lambda path: write_bands(path, "{}.png"),
    "ours.tif": lambda path: write_image(path, torch.from_numpy(PLANES / 65535)),
    "ours.npy": lambda path: write_image(path, torch.from_numpy(PLANES / 65535)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_kind_of_cube_reads_the_same(tmp_path, name):
    WRITERS[name](tmp_path / name)
    np.save(tmp_path / "labels.npy", np.arange(5))
    assert find_images(tmp_path, cubes=True) == [tmp_path / name]
    assert_close(read_image(tmp_path / name), torch.from_numpy(PLANES / 65535).float())


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([{}], object), "cannot read"),
        (np.zeros((9, 9, 9)), "not plainly"),
        (np.zeros((300, 2, 257), np.uint8), "limit of 256"),
        (np.zeros((9, 9, 4), np.int64), "int64"),
    ],
)
def test_a_bad_array_is_refused(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(ValueError, match=message):
        read_image(tmp_path / "a.npy")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_image("train.npy", cube(9))
    write_image("test.tif", cube(9).flip(2))
    (tmp_path / "f.csv").write_text("nm,R,G,B\n400,0,0,1\n550,0,1,0\n700,1,0,0\n")
    (tmp_path / "t.csv").write_text("nm,long,short\n400,0,4\n700,2,0\n")
    return tmp_path


def test_the_target_is_the_projection(folder):
    sensor = Sensor("RGB", optics=read_optics("f.csv", "t.csv", 4, "400:700"))
    scene = torch.tensor([0.6, 0.0, 0.0, 0.3])[:, None, None]
    assert_close(sensor.target(scene).flatten(), torch.tensor([0.15, 0.3]))


@pytest.mark.parametrize("decoder", ["paper", "conv", "linear"])
@pytest.mark.parametrize("target", [(), ("--target", "t.csv")], ids=["cube", "projection"])
def test_from_training_to_a_reconstructed_file(folder, quick, decoder, target):
    optics = "--filters", "f.csv", "--bands", "400:700", *target
    design = ("--size", "2x4") if decoder == "linear" else ("--pattern", "bayer")
    budget = "--decoder", decoder, "--steps", 5, "--noise", 0.002, "--batch", 8
    assert cfa("train", "train.npy", "--out", "run", *optics, *design, *budget) == 0
    assert cfa("capture", "test.tif", "--model", "run", "--out", "mosaics") == 0
    assert cfa("reconstruct", "mosaics", "--model", "run", "--out", "results") == 0
    assert cfa("eval", "test.tif", "--model", "run", "--json", "scores.json") == 0
    got, want = read_image("results/test.tif"), load("run").sensor.target(read_image("test.tif"))
    assert got.shape == (2 if target else 9, 96, 104)
    score = decibels(got[:, 8:-8, 8:-8], want[:, 8:-8, 8:-8])
    [row] = json.loads((folder / "scores.json").read_text())
    assert score > 28 and row["mean_psnr"] == pytest.approx(score, abs=0.2)


def test_a_spectral_study(folder, quick, capsys):
    study = "compare", "train.npy", "--test", "test.tif", "--out", "study", "--decoder", "linear"
    study += "--filters", "f.csv", "--bands", "400:700", "--pattern", "bayer", "--pattern", "cfz"
    assert cfa(*study) == 0
    scores = json.loads((folder / "study/results.json").read_text())["scores"]
    assert [row["q50"] > 26 for row in scores] == [True, True]
    assert cfa(*study, "--exposure", 2) == 1 and "other optics" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("train", "train.npy", "--out", "run"), "9 bands, so give their filters"),
        (("train", "train.npy", "--out", "run", "--filters", "f.csv"), "--bands"),
        (("train", "train.npy", "--out", "r", "--filters", "f.csv", "--bands", "4,5"), "all 9"),
        (("eval", "test.tif", "--model", "learned"), "test.tif has 9 channels"),
        (("capture", "test.tif", "--pattern", "bayer", "--out", "m"), "test.tif has 9 channels"),
    ],
)
def test_scenes_and_filters_must_agree(folder, capsys, arguments, message):
    assert cfa(*arguments) == 1 and message in capsys.readouterr().err
