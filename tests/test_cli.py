import json
import re
import shutil
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import cfa_ext
from cfa_ext import camera

from support import cfa, decibels


@pytest.fixture(scope="module")
def run(pictures, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "<b>[red]&run"
    assert (
        cfa(
            "train",
            pictures,
            "--out",
            folder,
            "--pattern",
            "RGGB",
            "--steps",
            12,
        )
        == 0
    )
    return folder


def test_a_run_folder(run):
    assert sorted(path.name for path in run.iterdir()) == [
        "history.json",
        "model.safetensors",
        "report.html",
    ]
    page = (run / "report.html").read_text()
    assert "&lt;b&gt;[red]&amp;run" in page and "<b>[red]" not in page
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)"', page))
    assert page.count("data:image/png") == 6  # three pictures, as they are and as reconstructed


def test_eval(run, pictures, tmp_path, capsys):
    assert (
        cfa(
            "eval",
            pictures,
            "--model",
            run,
            "--noise",
            0.01,
            "--noise",
            0.04,
            "--json",
            tmp_path / "s.json",
        )
        == 0
    )
    low, high = json.loads((tmp_path / "s.json").read_text())
    assert (low["model"], low["pattern"], low["noise"], low["encoding"]) == (
        str(run),
        "RG/GB",
        0.01,
        "srgb",
    )
    assert high["q50"] + 3 < low["q50"] and 28 < low["q25"] < low["q50"] < low["q75"] < 50
    printed = capsys.readouterr().out
    assert f"{low['q50']:.2f}" in printed and run.name in printed


def test_capture_then_reconstruct_in_another_phase(run, pictures, tmp_path, device):
    assert (
        cfa("capture", pictures, "--pattern", "bggr", "--out", tmp_path / "raw", "--device", device)
        == 0
    )
    assert (
        cfa(
            "reconstruct",
            tmp_path / "raw",
            "--model",
            run,
            "--pattern",
            "BGGR",
            "--out",
            tmp_path / "rgb",
            "--device",
            device,
        )
        == 0
    )
    for path in pictures.iterdir():
        assert (
            decibels(cfa_ext.read_image(tmp_path / "rgb" / path.name), cfa_ext.read_image(path))
            > 27
        )


def test_a_mosaic_file_carries_its_tile(run, pictures, tmp_path, capsys):
    source = pictures / "coffee.png"
    for name in "m.png", "m.tif":
        assert cfa("capture", source, "--pattern", "GRBG", "--out", tmp_path / name) == 0
        for model in [], ["--model", run]:
            assert cfa("reconstruct", tmp_path / name, "--out", tmp_path / "x.png", *model) == 0
            assert decibels(cfa_ext.read_image(tmp_path / "x.png"), cfa_ext.read_image(source)) > 27
    assert cfa("capture", source, "--pattern", "cfz", "--out", tmp_path / "m.png") == 0
    for options, message in (
        ([], "cfa train DATA"),
        (["--model", run], "no shift"),
        (["--pattern", "bayer"], "was captured through"),
    ):
        assert cfa("reconstruct", tmp_path / "m.png", "--out", tmp_path / "y.png", *options) == 1
        assert message in capsys.readouterr().err


def test_an_array_carries_its_tile_and_may_be_written_again(pictures, tmp_path):
    mosaic, result = tmp_path / "mosaic.npy", tmp_path / "result.npy"
    for _ in range(2):
        assert cfa("capture", pictures / "coffee.png", "--pattern", "RGGB", "--out", mosaic) == 0
        assert cfa("reconstruct", mosaic, "--model", "bayer-conv", "--out", result) == 0
    assert np.load(mosaic).shape == (150, 160)
    assert decibels(*map(cfa_ext.read_image, (result, pictures / "coffee.png"))) > 28


def test_a_full_gpu_gets_one_line(pictures, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(camera, "capture", Mock(side_effect=torch.OutOfMemoryError("no room")))
    assert cfa("capture", pictures, "--pattern", "RGGB", "--out", tmp_path) == 1
    assert capsys.readouterr().err.count("png: no room") == 3
    monkeypatch.setattr(cfa_ext.Camera, "to", camera.capture)
    assert cfa("eval", pictures, "--model", "learned") == 1
    assert capsys.readouterr().err == "error: no room\n"


def test_one_bad_file_does_not_stop_a_batch(pictures, tmp_path, capsys):
    shutil.copytree(pictures, tmp_path / "in")
    (tmp_path / "in" / "broken.png").write_text("no")
    assert cfa("capture", tmp_path / "in", "--pattern", "cfz", "--out", tmp_path / "out") == 1
    assert len(list((tmp_path / "out").iterdir())) == 3
    assert "broken.png" in capsys.readouterr().err


def test_eval_and_train_name_every_bad_file(pictures, tmp_path, capsys):
    data = shutil.copytree(pictures, tmp_path / "in")
    (data / "broken.png").write_text("no")
    cfa_ext.write_image(data / "tiny.png", torch.rand(3, 9, 9))
    cfa_ext.write_image(data / "mosaic.png", torch.rand(1, 90, 90), pattern="bayer")
    scores = tmp_path / "scores.json"
    for _ in range(2):
        assert cfa("eval", data, "--model", "learned", "--json", scores) == 1
        assert json.loads(scores.read_text())[0]["pictures"] == 3
        errors = capsys.readouterr().err
        assert all(text in errors for text in ("broken.png", "tiny.png", "mosaic.png is a mosaic"))
    assert cfa("train", data, "--out", tmp_path / "run") == 1
    assert re.search("broken.png.*mosaic.png", capsys.readouterr().err)


def test_a_listed_file_that_is_missing_does_not_stop_a_batch(pictures, tmp_path, capsys):
    (tmp_path / "list.txt").write_text(f"gone.png\n{pictures / 'coffee.png'}\n")
    assert cfa("capture", tmp_path / "list.txt", "--pattern", "cfz", "--out", tmp_path / "out") == 1
    assert "gone.png" in capsys.readouterr().err
    assert str(cfa_ext.read_pattern(tmp_path / "out/coffee.png")) == "GBWW/RGWW/WWWW/WWWW"


def test_a_later_command_keeps_another_inputs_result(pictures, tmp_path, capsys):
    first, second = pictures / "coffee.png", tmp_path / "coffee.png"
    shutil.copy(pictures / "chelsea.png", second)
    options = "--pattern", "cfz", "--out", tmp_path / "out"
    assert [cfa("capture", path, *options) for path in (first, first, second)] == [0, 0, 1]
    assert "made from another file" in capsys.readouterr().err
    assert cfa("capture", second, *options, "--overwrite") == 0


BAD = {
    "train missing --out new": "no file or folder missing",
    "train in --out new --pattern RG/GX": "cannot read the tile",
    "train in --out new --noise much": "noise is a number",
    "train in --out new --noise 5": "from 0 to 1",
    "train in --out new --steps 1 --minutes 1": "not both",
    "train in --out new --decoder other": "other",
    "train in --out new --depth 5": "give --decoder conv",
    "train in --out new --decoder conv --depth 0": "from 1 to 16",
    "train in --out new --jitter 50": "from 0 to 1",
    "train in --out new --jitter nan": "from 0 to 1",
    "train in --out new --device tpu": "cpu, cuda",
    "train in --out in/coffee.png/run": "cannot write in",
    "train in --out run": "finished run",
    "train in": "--out",
    "eval in --model missing": "no model at missing",
    "eval in --model in/coffee.png": "not a cfa_ext model",
    "eval in --model run --json in/coffee.png": "is an input",
    "eval in --model run --json run/model.safetensors": "is an input",
    "eval in --model learned --json run/model.safetensors": "holds no scores",
    "eval in --model learned --json run/history.json": "holds no scores",
    "train in --out study": "report.html would be lost",
    "train in --out study --resume": "report.html would be lost",
    "compare in --test coffee.tif --pattern bayer --out run": "report.html would be lost",
    "demo --out run": "report.html would be lost",
    "train in --out new --pattern rccb --filters CMYW": "ambiguous beside a filter C",
    "capture in --model run --exposure 1 --out new": "--model without them",
    "eval in --model run --pattern cfz": "only for .npz",
    "train in --out run --resume --pattern cfz": "finished run with other pattern",
    "capture coffee.tif --pattern bayer --out in": "not ours",
    "capture in --pattern bayer --out in": "is an input",
    "capture in --pattern bayer --out one.png": "must be a folder",
    "capture in/coffee.png --pattern bayer --out one.jpg": "JPEG",
    "capture in/coffee.png coffee.tif --pattern bayer --out new": "would both be written",
    "reconstruct in/coffee.png --model run --out x.png": "colour picture",
    "reconstruct in/coffee.png --model run --out x.png --pattern cfz": "no shift",
}


@pytest.mark.parametrize(("command", "message"), BAD.items())
def test_bad_input_gets_one_line_and_loses_nothing(
    run, pictures, tmp_path, monkeypatch, capsys, command, message
):
    shutil.copytree(pictures, tmp_path / "in")
    shutil.copytree(run, tmp_path / "run")
    cfa_ext.write_image(tmp_path / "coffee.tif", torch.rand(3, 80, 80))
    (tmp_path / "study").mkdir()
    (tmp_path / "study/report.html").write_text("mine")
    monkeypatch.chdir(tmp_path)

    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    before = contents()
    assert cfa(*command.split()) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line
    assert contents() == before


def test_validation_pictures_inside_the_data_are_held_out(pictures, tmp_path, capsys):
    data = tmp_path / "data"
    shutil.copytree(pictures, data / "val")
    (data / "linked").symlink_to(pictures)
    (data / "loop").symlink_to(data)
    command = "train", data, "--val", data / "val", "--out", tmp_path / "run", "--pattern", "cfz"
    assert cfa(*command, "--decoder", "linear") == 0
    assert "Training pictures: 3 read" in capsys.readouterr().out
    assert cfa(*command, "--decoder", "linear", "--resume") == 0


def test_info(capsys):
    assert cfa("info") == 0
    assert re.search(r"CUDA kernels: +(built with nvcc|not built: )", capsys.readouterr().out)


def test_help_does_not_import_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "cfa_ext", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert (
        "reconstruct" in result.stdout and "typer" in result.stderr and "torch" not in result.stderr
    )


def test_demo(tmp_path, capsys):
    assert cfa("demo", "--out", tmp_path, "--minutes", 0.25) == 0
    assert re.search(r"2\.7 MP\) in [\d.]+ ms on \w+: fused kernel", capsys.readouterr().out)
    learned, bayer = json.loads((tmp_path / "scores.json").read_text())
    assert "W" in learned["pattern"] and min(learned["q50"], bayer["q50"]) > 30
    assert "The tile as it evolves" in (tmp_path / "report.html").read_text()
    assert cfa_ext.read_image(tmp_path / "frame.png").shape == (3, 1360, 2000)
