"""That the benchmark script works. Nothing here judges a time."""

import json
import subprocess
import sys
from pathlib import Path

RUN = Path(__file__).parent.parent / "benchmarks" / "run.py"


def benchmark(out, *arguments):
    command = [sys.executable, RUN, "--quick", "--device", "cpu", "--out", out, *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    return result, json.loads((out / "stages.json").read_text())


def test_every_timed_stage_reports(tmp_path):
    result, outcomes = benchmark(tmp_path)
    assert result.returncode == 0, result.stdout
    assert len(outcomes) == 8
    assert all(json.loads((tmp_path / f"{stage}.json").read_text()) for stage in outcomes)
    assert "training step, paper recipe" in result.stdout


def test_a_failing_stage_does_not_stop_the_next(tmp_path):
    result, outcomes = benchmark(
        tmp_path, "--data", tmp_path / "missing", "tests", "frames", "ceilings"
    )
    assert outcomes == {"tests": "ok", "frames": "FAILED with status 1", "ceilings": "ok"}
    assert result.returncode == 1 and "no file or folder" in result.stdout


def test_a_stage_over_its_time_is_stopped(tmp_path):
    assert "over its" in benchmark(tmp_path, "--patience", "0.001", "ops")[1]["ops"]
