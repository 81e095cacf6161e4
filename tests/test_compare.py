import json

import cv2
import numpy as np
import pytest
import torch

import cfa_ext
from cfa_ext import runs
from cfa_ext.compare import judge
from cfa_ext.scores import Score
from cfa_ext.uncertainty import estimates

from support import cfa, photograph


def test_a_study_goes_on_where_it_stopped(quick, pictures, tmp_path, monkeypatch, capsys):
    (tmp_path / "test").mkdir()
    for index in range(6):
        cfa_ext.write_image(
            tmp_path / "test" / f"{index}.png",
            photograph("chelsea")[:, 215:, 70 * index : 70 * index + 80],
        )
    command = [
        "compare",
        pictures,
        "--test",
        tmp_path / "test",
        "--out",
        tmp_path / "study",
        "--seeds",
        2,
    ]
    command += [
        "--pattern",
        "bayer",
        "--pattern",
        "learn",
        "--pattern",
        "GB/RG",
        "--noise",
        0.04,
        "--noise",
        0.01,
    ]
    trained, train_in = [], runs.train_in

    def interrupted_once(folder, trainer):
        trained.append(folder)
        trainer.stop = len(trained) == 3
        return train_in(folder, trainer)

    monkeypatch.setattr(runs, "train_in", interrupted_once)
    assert cfa(*command, "--steps", 4) == 130
    assert cfa(*command, "--steps", 4) == 0
    # The tile; two tiles at two levels with two seeds and a baseline; and the run that was stopped.
    assert len(set(trained)) == 1 + 2 * 2 * 3 == len(trained) - 1

    study = json.loads((tmp_path / "study" / "results.json").read_text())
    assert list(study["tiles"]) == ["bayer", "learned"] and len(study["scores"]) == 8
    for row in study["scores"]:
        assert row["pattern"] == study["tiles"][row["model"]]
        assert row["intervals"]["q50"][0] < row["q50"] < row["intervals"]["q50"][1]
    noisy = study["verdicts"][1]
    assert (noisy["noise"], noisy["ahead"], noisy["distinct"]) == (0.04, "learned", True)
    page = (tmp_path / "study" / "report.html").read_text()
    assert all(
        text in page for text in (noisy["text"], "PSNR against noise", "bayer, linear", "&plusmn;")
    )

    assert cfa(*command, "--steps", 5) == 1
    assert "other steps" in capsys.readouterr().err


def test_a_depth_reaches_the_conv_runs_and_not_the_baseline(quick, pictures, tmp_path, capsys):
    cfa_ext.write_image(tmp_path / "test.png", photograph("chelsea")[:, 215:, :80])
    command = ["compare", pictures, "--test", tmp_path / "test.png", "--out", tmp_path / "study"]
    command += "--pattern", "bayer", "--decoder", "conv"
    command += "--seeds", 1, "--steps", 1, "--jitter", 0.5
    assert cfa(*command, "--depth", 1) == 0
    conv, linear = map(cfa_ext.load, sorted(tmp_path.glob("study/runs/*/*")))
    assert (len(conv.decoder.body), linear.decoder.kind) == (1, "linear")
    assert conv.trained["augment"] == linear.trained["augment"] == 0.5
    assert cfa(*command, "--depth", 2) == 1
    assert "other depth (1)" in capsys.readouterr().err


def test_training_pictures_are_not_test_pictures(pictures, tmp_path, capsys):
    assert (
        cfa(
            "compare",
            pictures,
            "--test",
            pictures / "coffee.png",
            "--out",
            tmp_path,
            "--pattern",
            "bayer",
        )
        == 1
    )
    assert "both a training and a test picture" in capsys.readouterr().err


def simulated_tile(difficulty, quality, seeds):
    """Pictures differ by decibels; a seed moves every patch by about 0.05."""
    patches = [
        difficulty + quality + 0.05 * torch.randn(()) + 0.1 * torch.randn_like(difficulty)
        for _ in range(seeds)
    ]
    return estimates([Score(list(p), p.mean((1, 2)).tolist()) for p in patches])["q50"]


def test_verdicts_are_calibrated(monkeypatch):
    monkeypatch.setattr("cfa_ext.uncertainty.RESAMPLES", 60)

    def distinct(gap, seeds):
        difficulty = 40 + 3 * torch.randn(30, 1, 1).double() + torch.randn(30, 3, 4)
        tiles = {
            "a": simulated_tile(difficulty, gap, seeds),
            "b": simulated_tile(difficulty, 0, seeds),
        }
        return judge(tiles, 0.01, 30, seeds > 1)[0]["distinct"]

    assert sum(distinct(0.0, 3) for _ in range(40)) <= 4
    assert sum(distinct(0.5, 3) for _ in range(20)) >= 19
    assert not distinct(3.0, 1)


def test_gehler_shi_is_prepared_as_in_the_paper(tmp_path):
    (tmp_path / "png").mkdir()
    values = np.array([[[100, 129, 384], [129, 639, 639]]], np.uint16)
    for name in [f"8D5U{5524 + i}" for i in range(86)] + [f"IMG_{284 + i:04}" for i in range(482)]:
        cv2.imwrite(str(tmp_path / "png" / f"{name}.png"), values)
    assert cfa("gehler-shi", tmp_path / "png", "--out", tmp_path / "out") == 0
    assert [len(list((tmp_path / "out" / s).iterdir())) for s in ("train", "val", "test")] == [
        461,
        51,
        56,
    ]
    assert (tmp_path / "out/val/0122.png").exists() and (tmp_path / "out/test/0100.png").exists()
    assert cv2.imread(str(tmp_path / "out/train/0086.png"))[0, 0].tolist() == [40, 51, 153]
    assert cv2.imread(str(tmp_path / "out/train/0087.png"))[0, 0].tolist() == pytest.approx(
        [0, 0, 127.5], abs=0.5
    )
    (tmp_path / "png" / "IMG_0300.png").unlink()
    assert cfa("gehler-shi", tmp_path / "png", "--out", tmp_path / "out") == 1
