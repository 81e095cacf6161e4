"""Builds the CPU kernels, and the CUDA kernels wherever nvcc is found."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension

# The stable ABI of torch 2.10: one build runs under that release and every later one.
CXX = [
    "-std=c++20",
    "-O3",
    "-g0",
    "-fvisibility=hidden",
    "-DTORCH_TARGET_VERSION=0x020a000000000000",
]
# These let loops over square roots and selects vectorise; unlike fast-math they keep NaN and Inf.
VECTORISE = ["-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast"]
PYBIND11 = pybind11.get_include()  # the copy inside torch 2.11 refuses the stable ABI
TARGETS = "7.5;8.0;9.0+PTX"
OLDEST_NVCC = (12, 1)


def files(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in Path("csrc").glob(pattern))


HEADERS = files("**/*.h", "**/*.cuh")


def find_cuda() -> tuple[Path | None, str]:
    """The toolkit's folder, and a line for `cfa info` on what was found."""
    home = os.environ.get("CUDA_HOME")
    nvcc = shutil.which("nvcc", path=home and f"{home}/bin")
    nvcc = nvcc or (None if home else shutil.which("/usr/local/cuda/bin/nvcc"))
    if not nvcc:
        return None, "not built: no nvcc was on PATH or under CUDA_HOME at install time"
    version = re.findall(r"release (\d+)\.(\d+)", subprocess.check_output([nvcc, "-V"], text=True))
    release = ".".join(version[0])
    if tuple(map(int, version[0])) < OLDEST_NVCC:
        return None, f"not built: nvcc {release} is older than 12.1"
    # nvcc on PATH may be a wrapper script, so ask it where it lives.
    plan = subprocess.run([nvcc, "--dryrun", "-c", "x.cu"], capture_output=True, text=True).stderr
    top = Path(re.findall(r"#\$ _HERE_=(.*)", plan)[0]).resolve().parent
    targets = os.environ["TORCH_CUDA_ARCH_LIST"] = os.environ.get("TORCH_CUDA_ARCH_LIST") or TARGETS
    return top, f"built with nvcc {release} for {targets}"


def cpu_module(cuda_build: str) -> Extension:
    define = "-DCFA_CUDA_BUILD=" + json.dumps(cuda_build)
    return cpp_extension.CppExtension(
        "_cfa_ext_cpu",
        files("cpu/*.cpp"),
        include_dirs=[PYBIND11],
        depends=HEADERS,
        extra_compile_args={"cxx": [*CXX, *VECTORISE, "-Wno-psabi", define]},
    )


def cuda_module(top: Path) -> Extension:
    # The .cu files include no torch header and link their own runtime, so nvcc need not match
    # torch's CUDA. Hiding torch's version stops its check; the digest stands in for the header
    # tracking that goes with it.
    cpp_extension.CUDA_HOME = str(top)
    torch.version.cuda = None
    digest = hashlib.sha256(b"".join(Path(name).read_bytes() for name in HEADERS)).hexdigest()
    return cpp_extension.CppExtension(
        "_cfa_ext_cuda",
        files("cuda/*.cpp", "cuda/*.cu"),
        depends=HEADERS,
        include_dirs=[PYBIND11, str(top / "include")],
        library_dirs=[str(top / "lib64"), str(top / "lib")],
        libraries=["cudart_static", "rt", "dl", "pthread"],
        extra_compile_args={
            "cxx": [*CXX, "-DUSE_CUDA"],
            "nvcc": [
                "-std=c++17",
                "-O3",
                "-diag-suppress=177",
                "-lineinfo",
                "-Xcompiler=-fvisibility=hidden",
                f"-DHEADERS_{digest}",
            ],
        },
        # Under a CUDA torch, libtorch brings in the library that knows the current stream.
        extra_link_args=["-Wl,--no-as-needed", "-ltorch", "-Wl,--exclude-libs,ALL"],
    )


class Build(cpp_extension.BuildExtension):
    def run(self) -> None:
        # Without nvcc, an earlier build's module would be packaged with the new Python.
        for earlier in Path(self.build_lib).glob("_cfa_ext_cuda*"):
            earlier.unlink()
        super().run()


top, cuda_build = find_cuda()
print(f"CUDA kernels: {cuda_build}", file=sys.stderr)
setup(
    ext_modules=[cpu_module(cuda_build), *([cuda_module(top)] if top else [])],
    cmdclass={"build_ext": Build},
)
