"""The ops under torch's own machinery: opcheck, compile, autocast and threads."""

import pytest
import torch
from torch.testing import assert_close

from cfa_ext import kernels, ops, reference
from cfa_ext.decoders.packing import pack

from support import random_camera


def samples(device):
    def rand(*shape, grad=True):
        return torch.rand(shape, device=device, requires_grad=grad)

    def plain(*shape):
        return rand(*shape, grad=False)

    pixels = torch.zeros(300, dtype=torch.uint16, device=device)
    table, step = torch.tensor([[0, 10, 10]], device=device), torch.tensor(3, device=device)
    return {
        "mosaic_sample": (rand(2, 4, 9, 7), rand(4, 2, 3), 2.0),
        "mosaic_sample_backward": (
            plain(2, 1, 9, 7),
            plain(2, 4, 9, 7),
            plain(4, 2, 3),
            2.0,
            False,
            True,
        ),
        "dense": (rand(2, 3, 5), rand(4, 5), rand(4), 0.1, "exp", False),
        "dense_backward": (
            plain(3, 4),
            plain(3, 5),
            plain(4, 5),
            plain(3, 4),
            None,
            "relu",
            False,
            True,
            True,
            False,
        ),
        "gate_sum": (rand(3, 4, 6), rand(3, 4, 6), True),
        "gate_sum_backward": (plain(3), plain(3, 6), plain(3, 6), False),
        "cut_patches": (pixels, table, plain(4, 3), step, 0, [2, 4, 5], 0.0, 0.1, 0.0, 1e-3),
    }


@pytest.mark.parametrize("name", samples("cpu"))
def test_opcheck(device, name):
    torch.library.opcheck(getattr(torch.ops.cfa_ext, name).default, samples(device)[name])


def test_opcheck_reconstruct(device):
    fast = bool(kernels.layout(device, True))
    if not (layout := kernels.layout(device, fast)):
        pytest.skip("this card has no fused kernel")
    packed = pack(layout, random_camera().decoder.state_dict(), 0.03).to(device)
    arguments = (
        torch.rand(1, 1, 9, 20, device=device),
        packed,
        [2, 2],
        [0, 1],
        1 / 3,
        0.03,
        True,
        fast,
        0,
        [8, 8, 3, 24],
    )
    torch.library.opcheck(torch.ops.cfa_ext.reconstruct.default, arguments)


def test_convolve_compiles():
    inputs = [torch.randn(s, requires_grad=True) for s in ((2, 5, 6, 7), (3, 3, 3, 5), (3,))]
    compiled = torch.compile(ops.convolve, fullgraph=True, backend="aot_eager")
    outputs = compiled(*inputs), ops.convolve(*inputs)
    assert_close(*[(out, *torch.autograd.grad(out.square().sum(), inputs)) for out in outputs])


def chain(module, x, logits, weight):
    products = module.log_linear(module.mosaic_sample(x, logits, 2.0).flatten(1), weight, 0.03)
    return module.gate_sum(products, products.flip(1), True)


def chain_inputs(device):
    shapes = (3, 4, 4, 4), (4, 2, 2), (6, 16)
    return [(0.2 * torch.rand(s, device=device)).requires_grad_() for s in shapes]


def test_compile(device):
    inputs = chain_inputs(device)
    got = torch.compile(chain, fullgraph=True)(ops, *inputs)
    want = chain(reference, *inputs)
    assert_close(got, want)
    assert_close(torch.autograd.grad(got.sum(), inputs), torch.autograd.grad(want.sum(), inputs))


def test_autocast_keeps_float32(device):
    x, logits, weight = chain_inputs(device)
    with torch.autocast(device.type, dtype=torch.bfloat16):
        got = chain(ops, x.bfloat16(), logits, weight)
    assert_close(got, chain(reference, x.bfloat16().float(), logits, weight))
    got.sum().backward()
    assert x.grad.dtype == torch.float32 and x.grad.abs().sum() > 0


def test_a_second_derivative_is_refused(device):
    inputs = chain_inputs(device)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(chain(ops, *inputs).sum(), inputs, create_graph=True)


def test_cpu_results_do_not_depend_on_the_thread_count():
    inputs = [torch.rand(s, requires_grad=True) for s in ((300, 4, 24, 24), (4, 8, 8), (200, 576))]
    results, before = [], torch.get_num_threads()
    for threads in 1, 2, 7:
        torch.set_num_threads(threads)
        out = chain(ops, inputs[0], inputs[1], inputs[2] / 576)
        results.append([out, *torch.autograd.grad(out.sum(), inputs)])
    torch.set_num_threads(before)
    assert_close(results[1:], results[:-1], atol=0, rtol=0)
