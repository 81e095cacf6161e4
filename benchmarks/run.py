"""Builds, tests, sanitizes and times everything, on the GPU if there is one. Needs no network.

    python benchmarks/run.py [--out results] [--data DIR] [--device cpu] [STAGE ...]

Each stage is a process of its own with a time limit, so one that fails or hangs does not stop the
rest. Rows are saved as JSON as they come, and printed together at the end.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# Each timed stage's function, and the seconds that a stage may take on a GPU machine.
TIMED = {
    "ceilings": ("bench_ops.ceilings", 30),
    "variants": ("bench_frames.variants", 45),
    "frames": ("bench_frames.frames", 110),
    "conv": ("bench_frames.conv", 120),
    "steps": ("bench_steps.steps", 110),
    "ops": ("bench_ops.differentiable", 90),
    "memory": ("bench_frames.memory", 30),
    "commands": ("bench_commands.commands", 120),
}
CHECKS = {"tests": 120, "memcheck": 120, "racecheck": 120}  # these run side by side
BUILD_SECONDS = 120
ALL_SECONDS = 465  # whatever the stages take, the run ends within 8 minutes
STARTED = time.monotonic()
GPU_STAGES = ["build", *CHECKS, *(stage for stage in TIMED if stage not in ("conv", "commands"))]
SANITIZED = (
    "test_log_linear or test_gradient_of_one or test_cut_patches or test_tf32"
    " or test_every_candidate or test_many_regions"
)


def command_for(stage: str, options: argparse.Namespace) -> list[str]:
    if stage == "build":
        return [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--no-build-isolation",
            "--no-deps",
            "--no-index",
            "--force-reinstall",
            str(ROOT),
        ]
    if stage in TIMED:
        given = {
            "--out": options.out,
            "--device": options.device,
            "--data": options.data,
            "--encoding": options.encoding,
        }
        flags = [str(part) for pair in given.items() if pair[1] for part in pair] + [
            "--quick"
        ] * options.quick
        return [sys.executable, __file__, "--here", *flags, stage]
    pytest = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-v"]
    if stage == "tests":
        names = (
            ["ops"]
            if options.quick
            else ["ops", "fused", "conv", "camera", "train", "torch_integration"]
        )
        selection = (
            "test_log_linear"
            if options.quick
            else "cuda"
            if options.device == "cuda"
            else "not cuda"
        )
        return [*pytest, *(str(ROOT / f"tests/test_{name}.py") for name in names), "-k", selection]
    tool = shutil.which("compute-sanitizer") or "compute-sanitizer"
    small = [
        str(ROOT / "tests/test_ops.py"),
        str(ROOT / "tests/test_fused.py"),
        "-k",
        f"cuda and ({SANITIZED})",
    ]
    return [
        tool,
        "--tool",
        stage,
        "--error-exitcode",
        "1",
        "--kernel-name",
        "kns=cfa",
        *pytest,
        *small,
    ]


def run_together(stages: list[str], options: argparse.Namespace) -> dict[str, str]:
    """Each stage's outcome; its output goes to a log."""
    limits = {
        "build": BUILD_SECONDS,
        **CHECKS,
        **{stage: limit for stage, (_, limit) in TIMED.items()},
    }
    start, running, outcomes = time.monotonic(), {}, {}
    for stage in stages:
        environment = dict(os.environ)
        if stage == "memcheck":  # or an overrun would land in another of torch's pooled tensors
            environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
        (options.out / f"{stage}.json").unlink(missing_ok=True)
        with (options.out / f"{stage}.log").open("w") as log:
            try:
                running[stage] = subprocess.Popen(
                    command_for(stage, options),
                    stdout=log,
                    stderr=log,
                    env=environment,
                    start_new_session=True,
                )
            except OSError as error:
                outcomes[stage] = f"FAILED: {error}"
    for stage, process in running.items():
        limit = min(
            limits[stage] * options.patience, STARTED + ALL_SECONDS * options.patience - start
        )
        try:
            code = process.wait(max(0, start + limit - time.monotonic()))
            outcomes[stage] = f"FAILED with status {code}" if code else "ok"
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as stop:
            os.killpg(process.pid, signal.SIGKILL)
            if isinstance(stop, KeyboardInterrupt):
                raise
            outcomes[stage] = f"FAILED: over its {max(limit, 0):.0f} s"
    for stage in stages:
        print(f"{stage}: {outcomes[stage]} ({time.monotonic() - start:.0f} s)", flush=True)
    return outcomes


def run_here(stage: str, options: argparse.Namespace) -> None:
    from importlib import import_module

    import torch

    from harness import Bench

    module, function = TIMED[stage][0].split(".")
    torch.manual_seed(0)
    bench = Bench(
        torch.device(options.device),
        options.out,
        options.data,
        options.encoding,
        options.quick,
        stage,
    )
    getattr(import_module(module), function)(bench)


def print_table(stages: list[str], out: Path) -> None:
    def text(value: object) -> str:
        return (
            f"{value:.{3 if abs(value) < 999 else 5}g}" if isinstance(value, float) else str(value)
        )

    for path in (out / f"{stage}.json" for stage in stages):
        for row in json.loads(path.read_text()) if path.exists() else []:
            print(
                f"{row.pop('work'):<46}"
                + ", ".join(f"{key}: {text(value)}" for key, value in row.items())
            )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("stages", nargs="*", help=f"of: build {' '.join([*CHECKS, *TIMED])}")
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--data", type=Path, help="pictures to use; default: scikit-image's")
    parser.add_argument("--encoding", choices=["srgb", "linear"])
    parser.add_argument("--device", choices=["cpu", "cuda"])
    parser.add_argument(
        "--patience", type=float, help="multiplies the time limits; default: 1 on a GPU, else 20"
    )
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to try the script itself")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.stages) - {"build", *CHECKS, *TIMED}:
        parser.error(f"there is no stage {unknown.pop()}")
    if options.here:
        run_here(options.stages[0], options)
        return 0

    import torch

    options.device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    gpu = options.device == "cuda" and torch.cuda.is_available()
    options.patience = options.patience or (1 if gpu else 20)
    if gpu:  # one target builds in a third of the time
        os.environ.setdefault(
            "TORCH_CUDA_ARCH_LIST", "{}.{}".format(*torch.cuda.get_device_capability())
        )
    stages = options.stages or (GPU_STAGES if gpu else list(TIMED))
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "model.safetensors").unlink(missing_ok=True)
    groups = (
        [[s] for s in stages if s == "build"]
        + [[s for s in stages if s in CHECKS]]
        + [[s] for s in stages if s in TIMED]
    )
    outcomes: dict[str, str] = {}
    for group in groups:
        outcomes |= run_together(group, options)
        (options.out / "stages.json").write_text(json.dumps(outcomes, indent=1))
    failed = [stage for stage, outcome in outcomes.items() if outcome != "ok"]
    for stage in failed:
        log = (options.out / f"{stage}.log").read_text()
        print(f"\n{stage} {outcomes[stage]}; its log ends:\n{log[-1200:]}")
    print()
    print_table(stages, options.out)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
