import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.nn import functional
from torch.testing import assert_close

import cfa_ext
from cfa_ext import store

from support import random_camera

STORED = Path(__file__).parent / "stored"


def test_a_model_file_is_the_whole_camera(tmp_path, device):
    camera = random_camera("RW/WB", proposals=3, features=5)
    camera.trained = {"noise": [0.0, 0.02], "encoding": "linear"}
    camera.save(tmp_path / "model.safetensors")
    again = cfa_ext.load(tmp_path, device)
    mosaic = torch.rand(1, 17, 19)
    assert_close(again.reconstruct(mosaic).cpu(), camera.reconstruct(mosaic))
    assert (again.pattern, again.trained) == (camera.pattern, camera.trained)


def authors_weights():
    shapes = {
        "int1_0": (4608, 576),
        "intOut_0": (72, 72, 1, 1),
        "intOut_1": (72,),
        "sOut0_0": (4608, 128),
        "sOut0_1": (4608,),
        "conv1_0": (128, 1, 8, 8),
        "conv2_0": (128, 128, 2, 2),
        "conv3_0": (128, 128, 2, 2),
        **{f"conv{i}_1": (128,) for i in (1, 2, 3)},
    }
    return {
        name: torch.randn(shape) * (0.002 if name == "int1_0" else 0.05)
        for name, shape in shapes.items()
    }


def test_the_authors_layout(tmp_path):
    w = authors_weights()
    np.savez(tmp_path / "weights.npz", **{name: t.numpy() for name, t in w.items()})
    s = torch.rand(5, 1, 24, 24)
    products = (torch.log(s.flatten(1) + 1e-8) @ w["int1_0"].T).exp().view(5, 72, 8, 8)
    proposals = functional.conv2d(products, w["intOut_0"], w["intOut_1"])
    x = s
    for i, stride in (1, 8), (2, 1), (3, 1):
        x = functional.conv2d(x, w[f"conv{i}_0"], w[f"conv{i}_1"], stride).relu()
    gates = (x.flatten(1) @ w["sOut0_0"].T + w["sOut0_1"]).relu().view(5, 72, 8, 8)
    want = (gates * proposals).view(5, 24, 3, 8, 8).sum(1)
    assert_close(cfa_ext.load(tmp_path / "weights.npz", pattern="GB/RG").decoder(s), want)
    with pytest.raises(ValueError, match="give the pattern"):
        cfa_ext.load(tmp_path / "weights.npz")


class Bomb:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


def test_an_npz_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "weights.npz", conv1_0=np.array([Bomb()]))
    with pytest.raises(ValueError, match="not a usable model"):
        cfa_ext.load(tmp_path / "weights.npz", pattern="bayer")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 3}, "upgrade cfa_ext"),
        ({"kind": "checkpoint"}, "is a checkpoint"),
        ({"decoder": "other"}, "not a usable model"),
        ({"options": {"proposals": 10**6}}, "size mismatch"),
        ({"pattern": "RGB"}, "does not divide"),
    ],
)
def test_a_wrong_header(tmp_path, change, message):
    path = tmp_path / "m.safetensors"
    random_camera(proposals=1, features=2).save(path)
    header, tensors = store.read(path, "model")
    safetensors.torch.save_file(tensors, path, {"cfa_ext": json.dumps(header | change)})
    with pytest.raises(ValueError, match=message):
        cfa_ext.load(path)


@pytest.mark.parametrize("keep", [0, 5, 100, -1])
def test_a_truncated_file(tmp_path, keep):
    path = tmp_path / "m.safetensors"
    random_camera(proposals=1, features=2).save(path)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ValueError, match="damaged"):
        cfa_ext.load(path)


@pytest.mark.parametrize("version", range(1, store.FORMAT + 1))
@pytest.mark.parametrize("decoder", ["paper", "conv", "linear"])
def test_files_of_every_format_still_give_their_result(version, decoder):
    expected = safetensors.torch.load_file(STORED / f"format{version}-expected.safetensors")
    camera = cfa_ext.load(STORED / f"format{version}-{decoder}.safetensors")
    assert_close(camera.reconstruct(expected["mosaic"], precision="exact"), expected[decoder])


def test_format_2_holds_the_whole_sensor():
    assert cfa_ext.load(STORED / "format2-linear.safetensors").sensor.optics == cfa_ext.Optics(
        filters={"A": (0.2, 0.1, 0, 0), "T": (0, 0.05, 0.15, 0.1), "W": (0.25,) * 4},
        names={"A": "amber", "T": "teal"},
        bands=(650, 580, 510, 440),
        target=((0.5, 0.5, 0, 0), (0, 0, 0.25, 0.75)),
        exposure=1.5,
        full_well=4000,
    )
