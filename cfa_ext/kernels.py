"""The compiled modules: which were built, and which will run.

They live outside the package, so a checkout's `cfa_ext/` finds the installed ones.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch

if not find_spec("_cfa_ext_cpu"):
    raise ImportError("cfa_ext's kernels are not built: run `pip install .` in its folder")
cpu = import_module("_cfa_ext_cpu")
cuda = import_module("_cfa_ext_cuda") if torch.version.cuda and find_spec("_cfa_ext_cuda") else None

# Once it has freed a block this large, glibc keeps such blocks for reuse. Otherwise it returns
# each step's gradients to the system and faults them in again, which costs a tenth of the step.
torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


def cuda_obstacle() -> str | None:
    """Why the CUDA kernels cannot run, if they cannot."""
    if not find_spec("_cfa_ext_cuda"):
        return f"the CUDA kernels were {cpu.cuda_build}"
    if not torch.version.cuda:
        return f"torch {torch.__version__} is not a CUDA build"
    if not cuda or not torch.cuda.is_available():
        return "torch sees no GPU"
    try:
        cuda.candidates()  # loads a kernel, which needs a new enough driver and a target that fits
    except RuntimeError as error:
        return f"the kernels, {cpu.cuda_build}, do not load on this card and driver ({error})"
    return None


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, or by default the GPU if the kernels can use one."""
    if name is None:
        obstacle = cuda_obstacle()
        if obstacle and torch.cuda.is_available():
            warnings.warn(f"running on the CPU, because {obstacle}", stacklevel=2)
        return torch.device("cpu" if obstacle else "cuda")
    kind, colon, index = str(name).partition(":")
    if kind not in ("cpu", "cuda") or (colon and not index.isdigit()):
        raise ValueError(f"the device must be cpu, cuda or cuda:N, not {name!r}")
    if kind == "cuda" and (obstacle := cuda_obstacle()):
        raise ValueError(f"cannot use {name}: {obstacle}")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise ValueError(f"cannot use {name}: torch sees {torch.cuda.device_count()} GPUs")
    return torch.device(name)


def _module(device: torch.device) -> ModuleType:
    if device.type == "cpu":
        return cpu
    if device.type == "cuda" and cuda:
        return cuda
    raise ValueError(f"there are no kernels for {device}; `cfa info` says why")


def layout(device: torch.device, fast: bool) -> str:
    """How the device's fused kernel of that precision wants its weights; empty if it has none."""
    with torch.cuda.device(device if device.type == "cuda" else -1):
        return _module(device).layout(fast)


@contextmanager
def matmul_precision(precision: str) -> Iterator[None]:
    """Sets torch's switches to "ieee" or "tf32"; the CUDA ops follow them too."""
    matmul, conv = torch.backends.cuda.matmul, torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before = matmul.fp32_precision, conv.fp32_precision
    matmul.fp32_precision = conv.fp32_precision = precision
    try:
        yield
    finally:
        matmul.fp32_precision, conv.fp32_precision = before


def short_float(device: torch.device) -> torch.dtype | None:
    """The 16-bit float that torch's convolutions train faster in on the device, if any."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else None
    return torch.bfloat16 if cpu.has_bfloat16 else None


def path(device: torch.device, fast: bool) -> str:
    """What reconstructs a frame with the paper's decoder."""
    return {
        "int16": "fused kernel, 16-bit integer dot products",
        "float32": "fused kernel, float32",
        "fragments": "fused kernel, fp16 tensor cores",
        "": "float32 ops on strips",
    }[layout(device, fast) or layout(device, False)]


def describe() -> dict[str, str]:
    """What `cfa info` prints."""
    device, obstacle = choose_device(), cuda_obstacle()
    return {
        "torch": torch.__version__,
        "CPU kernels": f"built with compiler {cpu.compiler}",
        "Instruction set": f"{cpu.instruction_set()}, the best of "
        f"{', '.join(cpu.instruction_sets())} on this processor",
        "Threads": str(torch.get_num_threads()),
        "CUDA kernels": cpu.cuda_build,
        "Default device": f"cpu, because {obstacle}"
        if obstacle
        else f"cuda, {torch.cuda.get_device_name()}",
        "Precision fast": path(device, True),
        "Precision exact": path(device, False),
    }
