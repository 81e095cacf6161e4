"""Whatever stops a run, nothing is lost."""

import errno
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from cfa_ext import load, report, store, train

from support import cfa

OPTIONS = "--device", "cpu", "--steps", 30, "--size", "4x4", "--count", "W=:6"


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def saved_step(run):
    checkpoint = run / "checkpoint.safetensors"
    return store.read(checkpoint, "checkpoint")[0]["position"]["step"] if checkpoint.exists() else 0


def test_a_run_killed_again_and_again_ends_bit_identical(pictures, tmp_path, quick):
    run, script = tmp_path / "killed", Path(__file__).with_name("quick_cfa.py")
    command = sys.executable, script, "train", pictures, "--out", run, "--resume", *OPTIONS
    # While annealing, in the joint stage, while fitting, and in the middle of a write.
    for step, sign in (3, signal.SIGKILL), (15, signal.SIGINT), (22, signal.SIGKILL), (25, None):
        with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
            while saved_step(run) < step:
                assert process.poll() is None
                time.sleep(0.02)
            old = set(run.glob(".*.partial"))
            while not sign and set(run.glob(".*.partial")) <= old:
                assert process.poll() is None
            process.send_signal(sign or signal.SIGKILL)
        assert process.returncode and saved_step(run) >= step
    assert cfa("train", pictures, "--out", run, "--resume", *OPTIONS) == 0
    assert cfa("train", pictures, "--out", tmp_path / "whole", *OPTIONS) == 0
    got, want = load(run), load(tmp_path / "whole")
    torch.testing.assert_close(got.state_dict(), want.state_dict(), atol=0, rtol=0)
    assert names(run) == ["history.json", "model.safetensors", "report.html"]


def test_a_full_disk_keeps_the_last_checkpoint(pictures, tmp_path, quick, monkeypatch, capsys):
    writes, arguments = (
        [],
        ("train", pictures, "--out", tmp_path, "--pattern", "bayer", "--steps", 9),
    )

    def fill_up(descriptor):
        writes.append(descriptor)
        if len(writes) > 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(train, "CHECKPOINT_SECONDS", 0)
        patch.setattr(os, "fsync", fill_up)
        assert cfa(*arguments) == 1
    assert "checkpoint.safetensors: No space left" in capsys.readouterr().err
    assert names(tmp_path) == ["checkpoint.safetensors"] and saved_step(tmp_path) >= 2
    assert cfa(*arguments, "--resume") == 0 and load(tmp_path).trained["steps"] == 9


def test_a_run_stopped_before_its_report_gets_one_on_resuming(
    pictures, tmp_path, quick, monkeypatch
):
    arguments = "train", pictures, "--out", tmp_path, "--pattern", "bayer", "--decoder", "linear"
    with monkeypatch.context() as patch:
        patch.setattr(report, "write_report", Mock(side_effect=KeyboardInterrupt))
        assert cfa(*arguments) == 130
    model = (tmp_path / "model.safetensors").read_bytes()
    assert cfa(*arguments, "--resume") == 0 and (tmp_path / "report.html").exists()
    assert (tmp_path / "model.safetensors").read_bytes() == model


@pytest.mark.parametrize("change", [("--size", "4x4"), ("--exposure", 2), ("--count", "W=9")])
def test_a_run_resumes_only_as_it_was_started(pictures, tmp_path, capsys, change):
    stored = Path(__file__).parent / "stored/format1-checkpoint.safetensors"
    (tmp_path / "checkpoint.safetensors").write_bytes(stored.read_bytes())
    options = "--decoder", "linear", "--steps", 1, "--resume", *change
    assert cfa("train", pictures, "--out", tmp_path, *options) == 1
    cause = {"--size": "size", "--exposure": "optics", "--count": "limits"}[change[0]]
    assert f"started with other {cause}" in capsys.readouterr().err


def test_a_model_from_other_pictures_is_not_the_run_finished(pictures, tmp_path, quick, capsys):
    options = "--out", tmp_path, "--pattern", "bayer", "--decoder", "linear"
    assert cfa("train", pictures, *options) == 0
    assert cfa("train", pictures / "coffee.png", *options, "--resume") == 1
    assert "finished run with other data" in capsys.readouterr().err
    assert cfa("train", pictures, *options, "--resume") == 0


def test_a_solved_decoder_takes_no_steps_and_is_finished(pictures, tmp_path, quick, capsys):
    train = "train", pictures, "--out", tmp_path, "--pattern", "bayer", "--decoder", "linear"
    assert cfa(*train, "--steps", 5) == cfa(*train, "--steps", 5, "--resume") == 0
    assert "nothing to resume" in capsys.readouterr().out
