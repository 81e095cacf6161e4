"""The fused reconstruction against the float64 twin, on every set of kernels."""

import pytest
import torch

from cfa_ext import Optics, Pattern, kernels, ops
from cfa_ext.decoders.packing import pack

from support import ON_SHIM, decibels, float64_reconstruction, photograph, random_camera

pytestmark = pytest.mark.filterwarnings("error:this model runs in float32")
off_shim = pytest.mark.skipif(ON_SHIM, reason="too slow on the shim")


def frames(camera, shape):
    batch, height, width = shape
    scene = photograph("astronaut")
    crops = [scene[:, 40 * n : 40 * n + height, 100 : 100 + width] for n in range(batch)]
    return camera.capture(torch.stack(crops), 0.01)


def assert_fast(got, want):
    assert decibels(got, want) > 72
    assert (got.cpu() - want).abs().max() < 3e-3  # no single bad pixel, at a border or elsewhere


CASES = [
    ("GB/RG", (1, 37, 139), (1, 0), False, 1e-8),
    ("chakrabarti", (2, 8, 13), (3, 7), True, 0.03),
    ("cfz", (1, 64, 128), (0, 0), True, 0.03),
    ("RG/GB", (3, 2, 2), (0, 1), True, 0.03),
]


@pytest.mark.parametrize(("pattern", "shape", "shift", "normalise", "offset"), CASES)
@pytest.mark.parametrize("fast", [False, True])
def test_kernel(backend, fast, pattern, shape, shift, normalise, offset):
    if not (layout := kernels.layout(backend, fast)):
        pytest.skip("these kernels have no fused path of that precision")
    camera = random_camera(pattern, normalise, offset)
    mosaic = frames(camera, shape)
    packed = pack(layout, camera.decoder.state_dict(), offset).to(backend)
    arguments = (
        mosaic.to(backend),
        packed,
        camera.pattern.period,
        shift,
        1 if "W" in str(camera.pattern) else 1 / 3,
        offset,
        normalise,
        fast,
    )
    got, want = ops.reconstruct(*arguments), float64_reconstruction(camera, mosaic, shift)
    assert ((want > 0) & (want < 1)).float().mean() > 0.9  # clipping hides nothing
    if fast:
        assert_fast(got, want)
    else:
        assert (got.cpu() - want).abs().max() < 3e-6
    if not ON_SHIM:
        assert torch.equal(ops.reconstruct(*arguments), got)


@off_shim
@pytest.mark.parametrize("tile", ["xtrans", "RGB", "RGBWRGB/" * 7, "RGBWR/GBWRG/BWRGB"])
@pytest.mark.parametrize(("outputs", "proposals"), [(1, 5), (7, 3)])
def test_other_blocks_and_outputs(backend, tile, outputs, proposals):
    if backend.type == "cuda":
        pytest.skip("the tensor-core kernel has the paper's sizes")
    optics = Optics(target=[(0.2, 0.5, 0.3)] * outputs)
    camera = random_camera(tile, optics=optics, proposals=proposals, features=9)
    camera.decoder.gates.bias.detach().add_(1)  # so few gates must not all be shut
    mosaic, rows = frames(camera, (2, 61, 83)), camera.pattern.rows
    shift = camera.pattern.shift_to(shifted := Pattern(tuple(r[1:] + r[0] for r in rows)))
    want = float64_reconstruction(camera, mosaic, shift)
    assert want.shape == (2, outputs, 61, 83) and ((want > 0) & (want < 1)).float().mean() > 0.9
    assert_fast(camera.reconstruct(mosaic, shifted), want)
    assert (camera.reconstruct(mosaic, shifted, "exact") - want).abs().max() < 5e-6
    assert camera.decoder.fused.packed


def test_every_candidate(backend):
    module = kernels.cuda if backend.type == "cuda" else kernels.cpu
    if not hasattr(module, "candidates") or not module.candidates():
        pytest.skip("only the tensor-core kernel has candidates")
    camera = random_camera()
    mosaic = frames(camera, (1, 70, 130))  # nine regions: every candidate has spare warps
    packed = pack("fragments", camera.decoder.state_dict(), 0.03).to(backend)
    want = float64_reconstruction(camera, mosaic)
    for index in range(len(module.candidates())):
        assert_fast(
            ops.reconstruct(
                mosaic.to(backend), packed, (2, 2), (0, 0), 1 / 3, 0.03, True, True, index
            ),
            want,
        )


@off_shim
def test_many_regions(backend):
    """Enough that, on a large card too, some thread blocks move on to a second group of regions."""
    camera = random_camera()
    mosaic = frames(camera, (2, 400, 400))
    assert_fast(camera.to(backend).reconstruct(mosaic), float64_reconstruction(camera, mosaic))


@off_shim
@pytest.mark.parametrize("kind", ["dark", "saturated", "noisy", "negative", "black"])
def test_hard_frames(backend, kind):
    camera = random_camera("cfz")
    scene = photograph("coffee")[None, :, 100:170, 200:330]
    mosaic = {
        "dark": camera.capture(scene / 100, 0.002),
        "saturated": camera.capture((scene * 8).clamp(max=1), 0.01),
        "noisy": camera.capture(scene, 0.3),
        "negative": camera.capture(scene) - 0.1,
        "black": 0 * scene[:, :1],
    }[kind]
    want = float64_reconstruction(camera, mosaic)
    assert_fast(camera.to(backend).reconstruct(mosaic), want)
    assert (camera.reconstruct(mosaic, precision="exact").cpu() - want).abs().max() < 1e-5


@off_shim
def test_hostile_weights_run_exact_and_say_so(backend):
    if not kernels.layout(backend, True):
        pytest.skip("these kernels have no 16-bit path")
    camera = random_camera()
    with torch.no_grad():  # two huge products whose difference is the answer
        products = camera.decoder.products.weight.unflatten(0, (64, 72))
        products[:, 1] = products[:, 0] + 1e-5 * torch.randn(64, 576)
        camera.decoder.mix.weight[:, :2] = torch.tensor([300.0, -300.0])
    mosaic = frames(camera, (1, 40, 40))
    with pytest.warns(UserWarning, match="runs in float32"):
        got = camera.to(backend).reconstruct(mosaic)
    assert torch.equal(got, camera.reconstruct(mosaic, precision="exact"))
    assert decibels(got, float64_reconstruction(camera, mosaic)) > 70


@off_shim
def test_integer_sums_cannot_overflow(backend):
    """The frame agrees in sign with a row of equal, large weights: the greatest sum there is."""
    if kernels.layout(backend, True) != "int16":
        pytest.skip("only the CPU sums integers")
    camera = random_camera("cfz")
    with torch.no_grad():
        camera.decoder.products.weight.fill_(1 / 576)
    packed = pack("int16", camera.decoder.state_dict(), 0.03)
    for level in 0.0, 1.0:
        mosaic = torch.full((1, 1, 16, 16), level)
        got = ops.reconstruct(mosaic, packed, (4, 4), (0, 0), 1, 0.03, True, True)
        assert (got - float64_reconstruction(camera, mosaic)).abs().max() < 5e-3


def test_weights_of_the_wrong_size_are_refused(backend):
    mosaic = torch.ones(1, 1, 8, 8, device=backend)
    with pytest.raises(ValueError, match="not packed"):
        ops.reconstruct(
            mosaic, mosaic.new_zeros(64, dtype=torch.uint8), (2, 2), (0, 0), 1, 0.03, True, True
        )
