"""What a build gives on other machines than this one."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def run(*command, cwd=None, **environment):
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_sdist_installs_without_nvcc(tmp_path, pictures):
    source, site = tmp_path / "source", tmp_path / "site"
    built = shutil.ignore_patterns(".*", "build", "*.egg-info", "*.so", "runs", "results")
    shutil.copytree(ROOT, source, ignore=built)
    pack = "from setuptools import build_meta; build_meta.build_sdist('..')"
    run(sys.executable, "-c", pack, cwd=source, CUDA_HOME=str(tmp_path))
    [sdist] = tmp_path.glob("*.tar.gz")
    cuda = sorted(path.name for path in (ROOT / "csrc/cuda").iterdir())
    assert sorted(re.findall(r"csrc/cuda/(.+)", run("tar", "tf", sdist))) == cuda
    run("tar", "xf", sdist, cwd=tmp_path)
    unpacked = tmp_path / sdist.name.removesuffix(".tar.gz")
    earlier = unpacked / f"build/lib.{sysconfig.get_platform()}-{sys.implementation.cache_tag}"
    earlier.mkdir(parents=True)
    (earlier / "_cfa_ext_cuda.so").touch()
    offline = "--no-build-isolation", "--no-deps", "--no-index", "--no-cache-dir"
    install = sys.executable, "-m", "pip", "install", *offline, "--target", site, unpacked
    run(*install, CUDA_HOME=str(tmp_path))
    assert [path.name for path in earlier.glob("*.so")] == [path.name for path in site.glob("*.so")]
    assert not list(site.glob("_cfa_ext_cuda*"))

    def cfa(*arguments):
        return run(sys.executable, "-m", "cfa_ext", *arguments, cwd=site)

    assert "not built: no nvcc" in cfa("info")
    train = "train", pictures, "--pattern", "bayer", "--decoder", "linear", "--device", "cpu"
    assert "report.html" in cfa(*train, "--out", tmp_path / "run")
    assert len(list(site.glob("cfa_ext/models/*"))) == 4


@pytest.mark.parametrize("name", ["_cfa_ext_cpu", "_cfa_ext_cuda"])
def test_a_module_uses_only_torchs_stable_abi(name):
    """That is C, so no C++ name of torch's may be needed."""
    if not (module := find_spec(name)):
        pytest.skip("not built")
    needed = run("nm", "--dynamic", "--undefined-only", "--demangle", module.origin)
    assert "aoti_torch_" in needed and not re.findall(r"\b(?:at|c10|torch)::.*", needed)
