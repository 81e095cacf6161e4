"""The native ops. Their plain twins are in `cfa_ext.reference`.

The differentiable ones compute in float32, or in float64 if an argument is; that also holds under
autocast, because 16-bit logs and exponentials are too coarse to train on.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cfa_ext import kernels, reference  # noqa: F401 (importing the kernels registers them)
from cfa_ext.winograd import PAD, WIDE

_native = torch.ops.cfa_ext
_TERMS = torch.kron(WIDE, WIDE)


def mosaic_sample(x: Tensor, logits: Tensor, alpha: float | Tensor) -> Tensor:
    """Sample x (N,C,H,W) through the repeated tile softmax(alpha * logits (C,Ph,Pw)): (N,1,H,W).

    `alpha=inf` selects each site's arg-max. A tensor `alpha` must be finite; it stays on the
    device, so a CUDA graph can change it between replays.
    """
    if isinstance(alpha, Tensor):
        logits, alpha = logits * alpha, 1.0
    return _native.mosaic_sample.default(*_promote(x, logits), alpha)


def log_linear(x: Tensor, weight: Tensor, offset: float) -> Tensor:
    """exp(log(x + offset) @ weight.T), for x (...,I) and weight (O,I)."""
    return dense(x, weight, None, offset, "exp")


def dense(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    log_offset: float | None = None,
    activation: str = "none",
) -> Tensor:
    """A linear layer with an optional log(x + log_offset) before it, and relu or exp after it."""
    x, weight, *biases = _promote(x, weight, *([] if bias is None else [bias]))
    bias = biases[0] if biases else None
    if x.is_cuda and log_offset is None and activation in ("none", "relu"):
        with torch.autocast("cuda", enabled=False):
            return reference.dense(x, weight, bias, None, activation)  # little to fuse: use cuBLAS
    # torch.compile cannot read the switch, so compiled code keeps full precision.
    tf32 = (
        x.is_cuda
        and not torch.compiler.is_compiling()
        and torch.backends.cuda.matmul.fp32_precision == "tf32"
    )
    return _native.dense.default(x, weight, bias, log_offset, activation, tf32)


def gate_sum(proposals: Tensor, gates: Tensor, normalise: bool = False) -> Tensor:
    """The sum over the last axis of gates * proposals.

    With `normalise`, each gate gains 1e-3 and the result is divided by the sum of the gates.
    """
    return _native.gate_sum.default(*_promote(proposals, gates), normalise)


def convolve(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A padded 3x3 convolution of x (N,I,H,W), best channels-last, by weight (O,3,3,I).

    It is native for float32 on the CPU. Other types and devices have cuDNN and oneDNN.
    """
    if not x.is_cpu or x.dtype != torch.float32:
        return reference.convolve(x, weight, bias)
    if x.dim() != 4 or weight.shape != (*bias.shape, 3, 3, x.shape[1]) or bias.dim() != 1:
        raise ValueError("expected x (N, I, H, W), weight (O, 3, 3, I) and bias (O)")
    inputs, outputs = -x.shape[1] % PAD, -len(bias) % PAD
    pixels = x.permute(0, 2, 3, 1)
    pixels = functional.pad(pixels, (0, inputs)) if inputs else pixels
    taps = functional.pad(weight.flatten(1, 2).permute(1, 2, 0), (0, outputs, 0, inputs))
    out = _Convolve.apply(pixels, taps, functional.pad(bias, (0, outputs)))
    return (out[..., :-outputs] if outputs else out).permute(0, 3, 1, 2)


def cut_patches(
    pixels: Tensor,
    images: Tensor,
    filters: Tensor,
    step: Tensor,
    seed: int,
    shape: tuple[int, int, int],
    noise: tuple[float, float],
    jitter: float = 0.0,
    shot: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Random flipped patches (N,C,H,W), and their noisy light (N,F,H,W) behind each filter (F,C).

    `pixels` is uint16 and holds each picture as (rows, columns, C); a row of `images` is a
    picture's first element, rows and columns. The result depends only on `seed` and `step`.
    The noise has variance s^2 + shot * light, with each patch's s drawn from the range `noise`.
    """
    return _native.cut_patches.default(
        pixels, images, filters, step, seed, shape, *noise, jitter, shot
    )


def reconstruct(
    mosaic: Tensor,
    packed: Tensor,
    period: tuple[int, int],
    shift: tuple[int, int],
    scale: float,
    offset: float,
    normalise: bool,
    fast: bool,
    candidate: int = 0,
    sizes: tuple[int, int, int, int] = reference.PAPER_SIZES,
) -> Tensor:
    """The paper's whole decoder in one kernel, (N,1,H,W) to (N,outputs,H,W); not differentiable.

    `sizes` are the block's height and width, the outputs and the proposals.
    """
    return _native.reconstruct.default(
        mosaic.detach(), packed, period, shift, scale, offset, normalise, fast, candidate, sizes
    )


def reconstruct_conv(
    mosaic: Tensor,
    packed: Tensor,
    period: tuple[int, int],
    shift: tuple[int, int],
    scale: float,
    sizes: tuple[int, int, int, int, int],
    fast: bool,
) -> Tensor:
    """The whole `conv` decoder in one CPU kernel; its twin is `ConvDecoder.forward`.

    `sizes` are the block's height and width, and the outputs, channels and depth.
    """
    return _native.reconstruct_conv.default(
        mosaic.detach(), packed, period, shift, scale, sizes, fast
    )


def _promote(*tensors: Tensor) -> list[Tensor]:
    if any(not t.is_floating_point() for t in tensors):
        raise TypeError(f"expected floating-point tensors, not {[t.dtype for t in tensors]}")
    dtype = torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32
    return [t if t.dtype == dtype else t.to(dtype) for t in tensors]


def _define(schema: str, fake: Callable[..., Any]) -> None:
    """Declare an op; `fake` gives its outputs' shapes to torch.compile."""
    name = "cfa_ext::" + schema[: schema.index("(")]
    torch.library.define(name, schema[schema.index("(") :], tags=[torch.Tag.pt2_compliant_tag])
    torch.library.register_fake(name, fake)


def _like(t: Tensor, wanted: bool = True) -> Tensor:
    return t.new_empty(t.shape if wanted else (0,))


_define(
    "mosaic_sample(Tensor x, Tensor logits, float alpha) -> Tensor",
    lambda x, *_: x.new_empty(x.shape[0], 1, *x.shape[2:]),
)
_define(
    "mosaic_sample_backward(Tensor grad, Tensor x, Tensor logits, float alpha, bool want_x,"
    " bool want_logits) -> (Tensor, Tensor)",
    lambda grad, x, logits, alpha, *wanted: tuple(map(_like, (x, logits), wanted)),
)
_define(
    "dense(Tensor x, Tensor weight, Tensor? bias, float? log_offset, str activation, bool tf32)"
    " -> Tensor",
    lambda x, weight, *_: x.new_empty(*x.shape[:-1], weight.shape[0]),
)
_define(
    "dense_backward(Tensor grad, Tensor x, Tensor weight, Tensor out, float? log_offset,"
    " str activation, bool tf32, bool want_x, bool want_weight, bool want_bias)"
    " -> (Tensor, Tensor, Tensor)",
    lambda grad, x, weight, *rest: tuple(map(_like, (x, weight, weight.sum(1)), rest[-3:])),
)
_define(
    "gate_sum(Tensor proposals, Tensor gates, bool normalise) -> Tensor",
    lambda proposals, gates, normalise: gates.new_empty(gates.shape[:-1]),
)
_define(
    "gate_sum_backward(Tensor grad, Tensor proposals, Tensor gates, bool normalise)"
    " -> (Tensor, Tensor)",
    lambda grad, proposals, gates, normalise: (_like(proposals), _like(gates)),
)
_define(
    "convolve(Tensor x, Tensor terms, Tensor bias) -> Tensor",
    lambda x, terms, bias: x.new_empty(*x.shape[:3], bias.numel()),
)
_define(
    "convolve_gradient(Tensor x, Tensor grad) -> Tensor",
    lambda x, grad: x.new_empty(len(_TERMS), x.shape[3], grad.shape[3]),
)
_define(
    "cut_patches(Tensor pixels, Tensor images, Tensor filters, Tensor step, int seed, int[] shape,"
    " float noise_low, float noise_high, float jitter, float shot) -> (Tensor, Tensor)",
    lambda pixels, images, filters, step, seed, shape, *_: tuple(
        filters.new_empty(shape[0], count, *shape[1:]) for count in reversed(filters.shape)
    ),
)
_define(
    "reconstruct(Tensor mosaic, Tensor packed, int[] period, int[] shift, float scale,"
    " float offset, bool normalise, bool fast, int candidate, int[] sizes) -> Tensor",
    lambda mosaic, *rest: mosaic.new_empty(mosaic.shape[0], rest[-1][2], *mosaic.shape[2:]),
)
_define(
    "reconstruct_conv(Tensor mosaic, Tensor packed, int[] period, int[] shift, float scale,"
    " int[] sizes, bool fast) -> Tensor",
    lambda mosaic, *rest: mosaic.new_empty(mosaic.shape[0], rest[-2][2], *mosaic.shape[2:]),
)


def _differentiate(
    name: str, backward: Callable[..., tuple[Tensor, ...]], tensors: int, keep_output: bool = False
) -> None:
    """Give an op its autograd Function. Its first `tensors` arguments are saved."""

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:tensors], *([output] if keep_output else []))
        ctx.options = inputs[tensors:]

    def checked_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(f"{name} has no second derivative; use cfa_ext.reference for that")
        wanted = ctx.needs_input_grad
        grads = backward(grad, *ctx.saved_tensors, *ctx.options, wanted[:tensors])
        return tuple(grads[i] if want else None for i, want in enumerate(wanted))

    torch.library.register_autograd(
        f"cfa_ext::{name}", checked_backward, setup_context=setup_context
    )


_differentiate(
    "mosaic_sample",
    lambda grad, x, logits, alpha, wanted: _native.mosaic_sample_backward.default(
        grad, x, logits, alpha, *wanted
    ),
    tensors=2,
)
_differentiate(
    "dense",
    lambda grad, x, weight, bias, out, offset, activation, tf32, wanted: (
        _native.dense_backward.default(grad, x, weight, out, offset, activation, tf32, *wanted)
    ),
    tensors=3,
    keep_output=True,
)
_differentiate(
    "gate_sum",
    lambda grad, proposals, gates, normalise, wanted: _native.gate_sum_backward.default(
        grad, proposals, gates, normalise
    ),
    tensors=2,
)


class _Convolve(torch.autograd.Function):
    """Of x (N,H,W,I), taps (9,I,O) and a bias."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, taps)
        return _convolve(x, taps, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        (x, taps), grad, grad_x = ctx.saved_tensors, grad.contiguous(), None
        if ctx.needs_input_grad[0]:
            grad_x = _convolve(grad, taps.flip(0).mT, x.new_zeros(x.shape[3]))
        grad_taps = _mix(_TERMS.T, _native.convolve_gradient.default(x, grad))
        return grad_x, grad_taps, grad.sum((0, 1, 2))


def _convolve(x: Tensor, taps: Tensor, bias: Tensor) -> Tensor:
    return _native.convolve.default(x, _mix(_TERMS, taps), bias)


def _mix(matrix: Tensor, terms: Tensor) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return torch.tensordot(matrix, terms, 1)
