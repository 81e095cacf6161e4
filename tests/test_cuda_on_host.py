"""Builds the CUDA sources with the host compiler against tests/cuda_host, and runs the op tests."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pybind11
import pytest
from torch.utils import cpp_extension

TESTS = Path(__file__).parent
HOST, CUDA = TESTS / "cuda_host", TESTS.parent / "csrc" / "cuda"
SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("g++"),
    reason="the shim needs g++ on x86-64 Linux",
)


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, (result.stdout + result.stderr)[-8000:]
    return result.stdout


def compile_to(folder, source, *flags):
    target = folder / f"{source.stem}.o"
    run(
        "g++",
        "-std=c++20",
        "-fPIC",
        "-U_FORTIFY_SOURCE",
        *flags,
        "-c",
        "-x",
        "c++",
        source,
        "-o",
        target,
    )
    return target


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    return compile_to(
        tmp_path_factory.mktemp("machine"),
        HOST / "machine.cpp",
        "-O3",
        "-march=native",
        "-fcf-protection=none",
    )


def test_the_cuda_kernels_pass_the_op_tests_under_sanitizers(machine, tmp_path):
    includes = [
        f"-isystem{p}"
        for p in (
            pybind11.get_include(),
            *cpp_extension.include_paths(),
            sysconfig.get_path("include"),
        )
    ]
    jobs = [
        (
            HOST / "module.cpp",
            "-O0",
            "-fvisibility=hidden",
            "-DTORCH_TARGET_VERSION=0x020a000000000000",
            *includes,
        )
    ]
    jobs += [
        (source, "-O1", "-g1", *SANITIZE, "-include", HOST / "shim.h")
        for source in (*CUDA.glob("*.cu"), HOST / "faults.cu")
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(lambda job: compile_to(tmp_path, *job), jobs))
    libraries = [f"-L{p}" for p in cpp_extension.library_paths()] + ["-ltorch_cpu"]
    run(
        "g++",
        "-shared",
        *SANITIZE,
        machine,
        *objects,
        *libraries,
        "-o",
        tmp_path / "_cfa_ext_cpu.so",
    )

    runtimes = [
        run("g++", f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {
        **os.environ,
        "PYTHONPATH": str(tmp_path),
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"
        ":malloc_context_size=0:alloc_dealloc_mismatch=0",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    files = TESTS / "test_ops.py", TESTS / "test_fused.py", HOST / "test_shim.py"
    # Capturing by `sys` lets a sanitizer's last words through.
    output = run(
        sys.executable,
        "-P",
        "-m",
        "pytest",
        "-v",
        "-v",
        "--capture=sys",
        "-p",
        "no:cacheprovider",
        *files,
        env=environment,
    )
    assert "test_every_candidate[reverse] PASSED" in output  # the shim's module was the one loaded


def test_the_shims_lane_layouts_are_cutes(machine, tmp_path):
    cutlass = find_spec("cutlass_library")
    if not cutlass or not shutil.which("nvcc"):
        pytest.skip("needs nvcc and the nvidia-cutlass package")
    include = Path(cutlass.origin).parent / "source" / "include"
    run(
        "nvcc",
        "-std=c++17",
        "-w",
        f"-I{include}",
        HOST / "layouts.cpp",
        machine,
        "-o",
        tmp_path / "layouts",
    )
    assert run(tmp_path / "layouts") == "1088 compared, 0 wrong\n"
