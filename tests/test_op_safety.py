"""No argument crashes an op or makes it read out of bounds."""

import math
import mmap
from contextlib import suppress

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cfa_ext import kernels, ops, reference
from cfa_ext.decoders import ConvDecoder, PaperDecoder

REFUSALS = ValueError, TypeError, RuntimeError


def mostly_zeros(*shape, dtype=torch.float32):
    """Over 2^31 elements, of which only the pages that are written take memory."""
    assert math.prod(shape) > 2**31
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000  # MAP_NORESERVE
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)  # far fewer faults
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def test_indices_past_two_to_the_31():
    x = mostly_zeros(2**21 + 1024, 1024)
    x[-1] = torch.rand(1024)
    last, weight = x[-1].sum().item(), torch.ones(1, 1024)

    def only_the_last(values, expected):
        values = values.flatten()
        return math.isclose(values[-1], expected, rel_tol=1e-5) and not values[:-1024].any()

    assert only_the_last(ops.dense(x, weight), last)
    assert only_the_last(ops.gate_sum(x, x), x[-1].square().sum())
    logits = torch.arange(2049.0).view(-1, 1, 1)
    assert only_the_last(
        ops.mosaic_sample(x.view(1, 2049, 1024, 1024), logits, math.inf), x[-1, -1]
    )


def test_patches_past_two_to_the_31():
    pixels = mostly_zeros(2**31 + 3 * 64, dtype=torch.uint16)
    pixels[2**31 :] = torch.randint(65536, (3 * 64,)).to(torch.uint16)
    arguments = pixels, torch.tensor([[2**31, 8, 8]]), torch.eye(3), torch.tensor(0), 0, (2, 4, 4)
    got, want = (module.cut_patches(*arguments, (0, 0))[0] for module in (ops, reference))
    torch.testing.assert_close(got, want)
    assert got.mean() > 0.3


def mostly(good, *bad):
    return st.sampled_from([good] * (9 * len(bad)) + list(bad))


def pairs(good):
    return st.tuples(*[mostly(good, 0, -1, 3, 2**31, -(2**62))] * 2)


odd_floats = 0.0, -1.0, 1e39, math.inf, math.nan
mosaics = st.builds(
    lambda shape, value, dtype, turned: (
        t.transpose(0, -1) if (t := torch.full(shape, value).to(dtype)).dim() and turned else t
    ),
    mostly((1, 1, 9, 21), (0, 1, 4, 4), (1, 1, 0, 4), (2, 3, 4, 4), (5,), ()),
    mostly(0.5, math.nan, math.inf, -1e30),
    mostly(torch.float32, torch.float64, torch.uint8),
    mostly(False, True),
)


@settings(max_examples=150)
@given(
    st.booleans(),
    mosaics,
    pairs(2),
    pairs(1),
    mostly(1.0, *odd_floats),
    mostly(0.03, *odd_floats),
    st.lists(mostly(None, 0, -2, 1, 7, 64, 2**32 + 2), min_size=5, max_size=5),
    mostly("packed", "random", "short", "offset"),
    st.booleans(),
)
def test_the_fused_decoders(
    backend, conv, mosaic, period, shift, scale, offset, changes, blob, fast
):
    decoder = ConvDecoder((2, 4), 4, 1) if conv else PaperDecoder((2, 4), 2, 4)
    with torch.no_grad():
        packed = decoder.pack(kernels.layout(torch.device("cpu"), fast))
    packed = {
        "packed": packed,
        "random": torch.randint_like(packed, 256),
        "short": packed[:-4],
        "offset": torch.cat([packed[:1], packed])[1:],
    }[blob].to(backend)
    sizes = [own if new is None else new for own, new in zip(decoder.sizes, changes, strict=False)]
    frame = mosaic.to(backend), packed, period, shift, scale
    with suppress(*REFUSALS):
        out = (
            ops.reconstruct_conv(*frame, sizes, fast)
            if conv
            else ops.reconstruct(*frame, offset, True, fast, 0, sizes)
        )
        assert out.shape == (len(mosaic), sizes[2], *mosaic.shape[2:])
        assert ((out >= 0) & (out <= 1)).all()


@settings(max_examples=150)
@given(
    mostly(192, 0, 191),
    st.lists(
        st.tuples(*[mostly(n, -1, 1, 2**31, 2**63 - 1, -(2**63)) for n in (0, 8, 8)]), max_size=2
    ),
    mostly((2, 3), (0, 3), (2, 0), (2, 200), (3,)),
    st.tuples(*[mostly(4, 0, -1, 9, 2**62)] * 3),
    st.tuples(*[mostly(0.1, *odd_floats)] * 3),
)
def test_the_sampler(backend, count, table, filters, shape, levels):
    pixels = torch.full((count,), 65535, dtype=torch.uint16)
    tensors = pixels, torch.tensor(table, dtype=torch.long), torch.ones(filters), torch.tensor(0)
    with suppress(*REFUSALS):
        scene, light = ops.cut_patches(
            *(t.to(backend) for t in tensors), 0, shape, levels[:2], 0.0, levels[2]
        )
        assert ((scene == 1) | scene.isnan()).all()  # nothing from outside the buffer
        assert light.shape == (shape[0], filters[0], *shape[1:])


tensors = st.builds(
    lambda shape, dtype: torch.ones(shape, dtype=dtype),
    mostly((2, 5, 3, 16), (2, 0, 3, 16), (2, 5, 4, 16), (2, 5, 3, 0), (2, 5, 3, 17), (16,), ()),
    mostly(torch.float32, torch.float64, torch.uint8),
)


@settings(max_examples=150)
@given(tensors, tensors, mostly((36, 16, 16), (35, 16, 16), (36, 16), ()), mostly(16, 0, 15, 32))
def test_the_convolution(x, grad, terms, outputs):
    with suppress(*REFUSALS):
        out = torch.ops.cfa_ext.convolve(x, torch.zeros(terms), torch.ones(outputs))
        assert out.shape == x.shape and (out == 1).all()
    with suppress(*REFUSALS):
        assert torch.ops.cfa_ext.convolve_gradient(x, 0 * grad).count_nonzero() == 0
