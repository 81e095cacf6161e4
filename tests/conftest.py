import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from cfa_ext import kernels

from support import ON_SHIM, QUICK, photograph

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=12 if ON_SHIM else 25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):  # they share the cores
    torch.set_num_threads(max(1, torch.get_num_threads() // workers))
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())

collect_ignore = [] if ON_SHIM else ["cuda_host"]

if ON_SHIM:
    BACKENDS = ["forward", "reverse"]  # the order in which the shim runs threads
else:
    BACKENDS = kernels.cpu.instruction_sets() + ([] if kernels.cuda_obstacle() else ["cuda"])
DEVICES = ["cpu"] + (["cuda"] if "cuda" in BACKENDS else [])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=BACKENDS)
def backend(request):
    """The device of each set of kernels that this machine can run, with that set in force."""
    if ON_SHIM:
        kernels.cpu.configure(reverse=request.param == "reverse")
    elif request.param != "cuda":
        kernels.cpu.use_instruction_set(request.param)
        request.addfinalizer(
            lambda: kernels.cpu.use_instruction_set(kernels.cpu.instruction_sets()[0])
        )
    return torch.device("cuda" if request.param == "cuda" else "cpu")


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.device(request.param)


@pytest.fixture
def quick(monkeypatch):
    """A short set-up, for tests of what training does rather than of how well."""
    from cfa_ext import recipes

    for name, value in QUICK.items():
        monkeypatch.setattr(recipes, name, value)


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """A folder of three small photographs."""
    from cfa_ext import write_image

    folder = tmp_path_factory.mktemp("pictures")
    for name, top, left in ("astronaut", 20, 120), ("coffee", 100, 200), ("chelsea", 60, 100):
        write_image(folder / f"{name}.png", photograph(name)[:, top : top + 150, left : left + 160])
    return folder
