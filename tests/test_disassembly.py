"""What nvcc made of the kernels: tensor cores, 16-byte copies and no local memory."""

import functools
import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from cfa_ext.kernels import cpu

MODULE = find_spec("_cfa_ext_cuda")
# The toolkit's own tools come first: newer ones cannot read all that nvcc 12.1 makes.
PATH = os.pathsep.join(
    [os.environ["PATH"], *(str(p) for root in sys.path for p in Path(root).glob("nvidia/*/bin"))]
)
CUOBJDUMP = shutil.which("cuobjdump", path=PATH)

pytestmark = pytest.mark.skipif(
    not (MODULE and CUOBJDUMP), reason="needs the CUDA module and cuobjdump"
)


@pytest.fixture(params=["sm_80", "sm_90"])
def target(request):
    return request.param


@functools.cache
def disassembly(target):
    command = [CUOBJDUMP, "-sass", "-arch", target, MODULE.origin]
    text = subprocess.check_output(command, text=True, env={**os.environ, "PATH": PATH})
    return dict(part.split("\n", 1) for part in text.split("Function : ")[1:])


def kernels(target, name, count):
    if not disassembly(target):
        pytest.skip(f"not built for {target}")
    found = [code for symbol, code in disassembly(target).items() if re.search(name, symbol)]
    assert len(found) == count
    return found


def test_no_kernel_uses_local_memory(target):
    assert not any(re.search(r"\b(LDL|STL)\b", code) for code in kernels(target, "_kernel", 27))


def test_the_fused_kernel(target):
    for code in kernels(target, "reconstruct_kernel", 5):
        for instruction in (
            r"HMMA\.16816\.F32",
            r"LDGSTS\.E\.BYPASS\S*\.128",
            r"LDSM\.16\.M88\.4",
            r"LDS\.128",
        ):
            assert re.search(instruction, code), instruction


def test_the_float_product_uses_tensor_cores(target):
    assert all("HMMA.1688.F32.TF32" in code for code in kernels(target, "product_kernelIf", 2))


def test_the_sensor_moves_sixteen_bytes_at_a_time(target):
    for code in kernels(target, "(for|back)ward_kernelIfLi4", 2):
        assert "LDG.E.128" in code and "STG.E.128" in code


def test_newer_cards_get_ptx():
    if "+PTX" not in cpu.cuda_build:
        pytest.skip("TORCH_CUDA_ARCH_LIST asked for none")
    listing = subprocess.check_output([CUOBJDUMP, "-lptx", MODULE.origin], text=True)
    assert listing.count(".ptx") == len(list(Path(__file__).parent.parent.glob("csrc/cuda/*.cu")))
