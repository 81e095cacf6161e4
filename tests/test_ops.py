"""Each op against its twin, on every set of kernels."""

import functools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from cfa_ext import kernels, ops, reference

from support import ON_SHIM

dtypes = st.sampled_from([torch.float32, torch.float64])
views = st.sampled_from(["plain", "sliced", "offset", "transposed"])


def viewed(t, view):
    """The same values, laid out as a user's slicing might leave them."""
    if view == "sliced":
        return torch.cat([t[..., :1], t], -1)[..., 1:] if t.shape[-1] else t
    if view == "offset":  # contiguous, but not aligned
        return torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape)
    return t.transpose(0, -1).contiguous().transpose(0, -1) if view == "transposed" else t


def check(name, tensors, options, device, dtype=torch.float32, view="plain"):
    """The op's value and gradients match those of its twin in float64."""
    ours = [viewed(t.to(device, dtype), view).detach().requires_grad_() for t in tensors]
    theirs = [t.to(dtype).double().detach().requires_grad_() for t in tensors]
    got, want = getattr(ops, name)(*ours, *options), getattr(reference, name)(*theirs, *options)
    grad = torch.randn(want.shape, dtype=dtype)
    got_all = [
        got,
        *torch.autograd.grad(
            got, ours, viewed(grad.to(device), view) if grad.dim() else grad.to(device)
        ),
    ]
    want_all = [want, *torch.autograd.grad(want, theirs, grad.double())]
    tolerance = 2e-5 if dtype == torch.float32 else 1e-11
    for a, b in zip(got_all, want_all, strict=True):
        assert a.dtype == dtype
        scale = max(1.0, b.abs().max().item()) if b.numel() else 1.0
        assert_close(a.cpu().double(), b, atol=tolerance * scale, rtol=0)


@pytest.mark.skipif(ON_SHIM, reason="only the CPU has this kernel")
@given(
    st.tuples(st.integers(0, 3), st.integers(1, 27), st.integers(1, 27)),
    st.tuples(*[st.sampled_from([1, 12, 16, 48, 70])] * 2),
    views,
    st.integers(1, 3),
)
def test_convolve(backend, request, shape, channels, view, threads):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    (batch, *size), (inputs, outputs) = shape, channels
    shapes = (batch, inputs, *size), (outputs, 3, 3, inputs), (outputs,)
    with kernels.matmul_precision("ieee"):
        check("convolve", list(map(torch.randn, shapes)), [], backend, view=view)


@given(
    st.tuples(
        st.integers(0, 3),
        st.integers(1, 9),
        st.integers(0, 21),
        st.sampled_from([0, 1, 3, 8, 20, 37]),
    ),
    st.tuples(st.integers(1, 9), st.integers(1, 9)),
    st.sampled_from([0.0, 1.0, 7.5, math.inf]),
    dtypes,
    views,
)
def test_mosaic_sample(backend, shape, tile, alpha, dtype, view):
    check(
        "mosaic_sample",
        [torch.rand(shape), torch.randn(shape[1], *tile)],
        [alpha],
        backend,
        dtype,
        view,
    )


@pytest.mark.parametrize(
    ("shape", "tile"),
    [((128, 4, 24, 24), (8, 8)), ((1, 5, 301, 403), (6, 4)), ((2, 6, 50, 64), (3, 5))],
)
def test_mosaic_sample_large(backend, shape, tile):
    check("mosaic_sample", [torch.rand(shape), torch.randn(shape[1], *tile)], [2.0], backend)


def test_mosaic_sample_takes_the_first_of_equal_logits(backend):
    x = torch.rand(1, 3, 4, 4, device=backend)
    assert torch.equal(ops.mosaic_sample(x, x.new_zeros(3, 2, 2), math.inf), x[:, :1])


def test_mosaic_sample_at_the_papers_final_alpha(backend):
    check(
        "mosaic_sample",
        [torch.rand(2, 4, 8, 8), torch.randn(4, 8, 8)],
        [1407.25],
        backend,
        torch.float64,
    )


def test_mosaic_sample_with_alpha_on_the_device(backend):
    x, logits = torch.rand(2, 4, 9, 9, device=backend), torch.randn(4, 3, 3, device=backend)
    assert_close(
        ops.mosaic_sample(x, logits, x.new_tensor(3.0)), reference.mosaic_sample(x, logits, 3.0)
    )


sizes = st.sampled_from([0, 1, 2, 7, 16, 33, 72, 130])


@given(
    sizes,
    sizes,
    sizes,
    st.sampled_from([None, 0.03]),
    st.sampled_from(["none", "relu", "exp"]),
    dtypes,
    views,
)
def test_dense(backend, rows, inputs, outputs, offset, activation, dtype, view):
    tensors = [
        torch.rand(rows, inputs),
        torch.randn(outputs, inputs) / max(inputs, 1),
        torch.randn(outputs),
    ]
    check("dense", tensors, [offset, activation], backend, dtype, view)


@pytest.mark.parametrize(
    ("shape", "outputs"),
    [((5,), 3), ((2, 3, 577), 70), ((270, 40), 790), ((600, 9), 20), ((3, 20), 600)],
)
def test_log_linear(backend, shape, outputs):
    check(
        "log_linear",
        [torch.rand(shape), torch.randn(outputs, shape[-1]) / shape[-1]],
        [0.03],
        backend,
    )


@pytest.mark.skipif(ON_SHIM, reason="the shim's card is small enough to take these paths above")
@pytest.mark.parametrize(("precision", "error"), [("ieee", 1e-5), ("tf32", 5e-3)])
def test_tf32_switch_on_many_tiles(backend, precision, error):
    x, weight = torch.rand(2200, 40), torch.randn(2100, 40) / 40
    with kernels.matmul_precision(precision):
        got = ops.log_linear(x.to(backend), weight.to(backend), 0.03)
    assert_close(got.cpu(), reference.log_linear(x, weight, 0.03), atol=0, rtol=error)


def test_log_linear_over_the_whole_range_of_floats(backend):
    x = torch.cat([torch.logspace(-37, 38, 500), torch.tensor([0.0, -1.0, math.nan])])[:, None]
    got = ops.log_linear(
        x[:500].to(backend), torch.tensor([[1.0], [-0.5], [2.0]], device=backend), 0.0
    )
    want = torch.cat([x, x.rsqrt(), x * x], 1)[:500]
    assert_close(got.cpu(), want, rtol=5e-5, atol=1e-37)
    special = ops.log_linear(x[500:].to(backend), torch.ones(1, 1, device=backend), 0.0)
    assert_close(special.cpu(), torch.tensor([[0.0], [math.nan], [math.nan]]), equal_nan=True)


@given(st.lists(st.integers(0, 9), max_size=3), st.integers(1, 40), st.booleans(), dtypes, views)
def test_gate_sum(backend, shape, count, normalise, dtype, view):
    gates = torch.randn(*shape, count).relu()
    check("gate_sum", [torch.randn_like(gates), gates], [normalise], backend, dtype, view)


GRADCHECKS = {
    "mosaic_sample": ([(2, 3, 3, 4), (3, 2, 3)], [1.7]),
    "log_linear": ([(3, 4), (2, 4)], [0.03]),
    "dense": ([(2, 3), (2, 3), (2,)], [None, "relu"]),
    "gate_sum": ([(3, 5), (3, 5)], [True]),
}


@pytest.mark.parametrize("name", GRADCHECKS)
def test_gradcheck(backend, name):
    shapes, options = GRADCHECKS[name]
    tensors = [
        torch.rand(s, dtype=torch.float64, device=backend, requires_grad=True) for s in shapes
    ]
    assert torch.autograd.gradcheck(lambda *ts: getattr(ops, name)(*ts, *options), tensors)


@pytest.mark.parametrize("name", GRADCHECKS)
def test_gradient_of_one_argument_alone(backend, name):
    shapes, options = GRADCHECKS[name]
    for wanted in range(len(shapes)):
        tensors = [
            torch.rand(s, device=backend, requires_grad=i == wanted) for i, s in enumerate(shapes)
        ]
        got, want = (
            torch.autograd.grad(getattr(m, name)(*tensors, *options).sum(), tensors[wanted])
            for m in (ops, reference)
        )
        assert_close(got, want, atol=1e-5, rtol=1e-4)


def picture_buffer(shapes, channels):
    counts = torch.tensor([rows * columns * channels for rows, columns in shapes])
    table = torch.cat([(counts.cumsum(0) - counts)[:, None], torch.tensor(shapes)], 1)
    return torch.randint(65536, (int(counts.sum()),)).to(torch.uint16), table


@given(
    st.sampled_from([(5, 8, 8), (3, 7, 9), (1, 1, 1), (40, 9, 9)]),
    st.sampled_from([1, 2, 3, 4, 31]),
    st.integers(-5, 10**7),
    st.integers(0, 2**40),
    st.sampled_from([0.0, 1.0]),
    st.sampled_from([0.0, 0.01]),
)
def test_cut_patches(backend, shape, channels, step, seed, jitter, shot):
    tensors = [
        *picture_buffer([(9, 9), (30, 17), (12, 40)], channels),
        torch.rand(4, channels) / channels,
        torch.tensor(step),
    ]
    got = ops.cut_patches(
        *(t.to(backend) for t in tensors), seed, shape, (0.01, 0.05), jitter, shot
    )
    want = reference.cut_patches(*tensors, seed, shape, (0.01, 0.05), jitter, shot)
    assert_close([t.cpu() for t in got], list(want), atol=3e-6, rtol=0)


def test_patch_noise_is_gaussian_and_independent(backend):
    pixels = torch.full((24 * 24,), 32768, dtype=torch.uint16, device=backend)
    arguments = (
        pixels,
        torch.tensor([[0, 24, 24]], device=backend),
        torch.ones(2, 1, device=backend),
    )
    light = [
        ops.cut_patches(
            *arguments, torch.tensor(step, device=backend), 0, (64, 24, 24), (0.01, 0.01)
        )[1]
        for step in (0, 1)
    ]
    z = (torch.stack(light) - 0.5) / 0.01
    assert abs(z.mean()) < 0.01 and abs(z.std() - 1) < 0.01 and abs(z.pow(4).mean() - 3) < 0.08
    for axis in range(5):
        assert abs((z * z.roll(1, axis)).mean()) < 0.015


@pytest.mark.parametrize(
    "row", [[-1, 8, 8], [1, 8, 8], [0, 3, 8], [0, 2**40, 2**40], [2**62, 8, 8]]
)
def test_a_wrong_picture_table_is_never_followed(backend, row):
    pixels, _ = picture_buffer([(8, 8)], 1)
    tensors = pixels, torch.tensor([row]), torch.ones(1, 1), torch.tensor(0)
    assert all(
        t.isnan().all()
        for t in ops.cut_patches(*(t.to(backend) for t in tensors), 0, (2, 4, 4), (0, 0))
    )


any_tensor = st.builds(
    lambda shape, dtype: torch.ones(shape, dtype=dtype),
    st.lists(st.integers(0, 2), max_size=4),
    st.sampled_from([torch.float32, torch.float32, torch.float64, torch.float16, torch.int32]),
)


@pytest.mark.parametrize(
    ("name", "option"), [("mosaic_sample", 1.0), ("log_linear", 0.1), ("gate_sum", True)]
)
@given(a=any_tensor, b=any_tensor)
def test_any_arguments_give_the_twins_result_or_an_error(backend, name, option, a, b):
    try:
        got = getattr(ops, name)(a.to(backend), b.to(backend), option)
    except (ValueError, TypeError):
        return
    assert_close(
        got.cpu().double(),
        getattr(reference, name)(a.double(), b.double(), option),
        atol=1e-5,
        rtol=0,
    )


def test_errors_name_the_shapes(backend):
    x = torch.ones(1, 3, 4, 4, device=backend)
    with pytest.raises(ValueError, match=r"\(1, 3, 4, 4\) and \(4, 2, 2\)"):
        ops.mosaic_sample(x, x.new_ones(4, 2, 2), 1.0)
    with pytest.raises(ValueError, match="alpha"):
        ops.mosaic_sample(x, x.new_ones(3, 2, 2), math.nan)
    with pytest.raises(ValueError, match=r"\(1, 3, 4, 4\) and \(2, 5\)"):
        ops.log_linear(x, x.new_ones(2, 5), 0.1)
