"""Lays out a decoder's weights as the fused kernels read them.

`float32` and `int16` mirror `Layer` in csrc/cpu/layer.h; `fragments` mirrors the stages of
csrc/cuda/weight_ring.cuh. The conv decoder's layout mirrors csrc/cpu/winograd.h.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from cfa_ext.winograd import NARROW, PAD, WIDE

QUANTUM = 8191  # the CPU kernel's largest 16-bit activation
TYPICAL_LIGHT = 0.1  # rounding the log layer's weights costs nothing at this level
POSITIONS, FEATURES = 64, 128
PANEL = 48


def pack(layout: str, weights: Mapping[str, Tensor], offset: float) -> Tensor:
    """Bytes for `ops.reconstruct`, from a `PaperDecoder`'s state on the CPU."""
    weights = {name: w.float() for name, w in weights.items()}
    if layout == "fragments":
        return _for_tensor_cores(weights, offset)
    return _for_cpu(weights, offset, layout == "int16")


def pack_conv(
    pairs: bool,
    block: tuple[int, int],
    linear: tuple[Tensor, Tensor],
    tables: Sequence[Tensor],
    layers: Sequence[tuple[Tensor, Tensor]],
) -> Tensor:
    """Bytes for `ops.reconstruct_conv`. Each layer is a weight and a bias."""

    def padded(t: Tensor, *axes: int) -> Tensor:
        extra = [-size % PAD if axis in axes else 0 for axis, size in enumerate(t.shape)]
        return functional.pad(t.float(), [n for more in reversed(extra) for n in (0, more)])

    def panels(terms: Tensor) -> Tensor:  # of (terms, outputs, depth)
        return _bytes(len(terms), *(panel.mT for panel in terms.split(PANEL, 1)))

    # The kernel has planes, where `to_blocks` has blocks.
    weight, bias = (t.unflatten(0, (math.prod(block), -1)).transpose(0, 1) for t in linear)
    weight = weight.unflatten(2, (3, 3, *block)).transpose(3, 4).flatten(2).flatten(0, 1)
    parts = [panels(padded(weight, 0)[None]), padded(bias.flatten(), 0)]
    parts.append(padded(torch.cat([table.flatten() for table in tables]), 0))
    for weight, bias in layers:
        terms, unit = _winograd(padded(weight.unflatten(1, (9, -1)), 0, 2), WIDE), None
        if pairs:  # each term is summed on its own, from activations of up to 2 QUANTUM
            rows, unit = _quantise(terms.flatten(1), 2 * terms.abs().sum(2).amax(1))
            terms = rows.view_as(terms).short().view(torch.int32)
        bias = padded(bias, 0)
        parts += [panels(terms.transpose(0, 1)), torch.ones_like(bias) if unit is None else unit]
        parts.append(bias)
    return _bytes(1, *parts)[0]


def _winograd(taps: Tensor, across: Tensor = NARROW) -> Tensor:
    """(outputs, 9, inputs) to (outputs, terms, inputs)."""
    return (torch.kron(NARROW, across) @ taps).contiguous()


def _bytes(rows: int, *parts: Tensor) -> Tensor:
    return torch.cat([part.reshape(rows, -1).contiguous().view(torch.uint8) for part in parts], 1)


def _quantise(weight: Tensor, reach: Tensor) -> tuple[Tensor, Tensor]:
    """Integer rows and their units, as fine as lets no sum overflow 32 bits.

    `reach` is the most that a row can make of inputs of size 1.
    """
    largest_sum = 2**31 // (QUANTUM + 1) - 2 * weight.shape[1]  # less what rounding may add
    unit = torch.maximum(weight.abs().amax(1) / 32767, reach / largest_sum).clamp(min=1e-30)
    return (weight / unit[:, None]).round_(), unit


def _for_cpu(w: Mapping[str, Tensor], offset: float, pairs: bool) -> Tensor:
    positions, values = w["conv1.weight"].shape[1], len(w["mix.weight"])
    # Zeros fill each layer up to the kernel's sizes.
    depth, count = positions + positions % 2, values + -values % 12

    def filled(
        name: str, copies: int, outputs: int, taps: int, inputs: int
    ) -> tuple[Tensor, Tensor]:
        weight = w[f"{name}.weight"].unflatten(0, (copies, -1)).unflatten(2, (taps, -1))
        bias = w.get(f"{name}.bias", torch.zeros(copies * weight.shape[1])).view(copies, -1)
        more = outputs - weight.shape[1]
        weight = functional.pad(weight, (0, inputs - weight.shape[3], 0, 0, 0, more))
        return weight.flatten(0, 1), functional.pad(bias, (0, more)).flatten()

    def layer(weight: Tensor, unit: Tensor | None, bias: Tensor, group: int, copies: int) -> Tensor:
        words = weight if unit is None else weight.short().view(torch.int32)
        grouped = words.unflatten(0, (-1, group)).transpose(1, 2)
        return _bytes(copies, grouped, torch.ones_like(bias) if unit is None else unit, bias)

    def plain(name: str, group: int, copies: int, *shape: int, short: bool = pairs) -> Tensor:
        weight, bias = filled(name, copies, *shape)
        weight = weight.flatten(1)
        weight, unit = _quantise(weight, weight.abs().sum(1)) if short else (weight, None)
        return layer(weight, unit, bias, group, copies)

    taps, bias = filled("products", positions, count, 9, depth)
    terms, scale = _winograd(taps).flatten(1), None
    if pairs:
        low, high, typical = (math.log(light + offset) for light in (0, 1, TYPICAL_LIGHT))
        terms, unit = _quantise(terms, taps.abs().sum((1, 2)))
        gain = 4 * terms.unflatten(1, (16, -1))[:, 5].sum(1) * unit  # only term 5 sees a constant
        bias = taps.sum((1, 2)) * typical + gain * ((low + high) / 2 - typical)
        scale = unit * (high - low) / (2 * QUANTUM)
    gates = plain("gates", 6, positions, count, 1, FEATURES)
    return _bytes(
        1,
        plain("conv1", 8, 1, FEATURES, 1, depth, short=False),
        *(plain(name, 8, 1, FEATURES, 4, FEATURES) for name in ("conv2", "conv3")),
        plain("mix", 6, 1, count, 1, count),
        _bytes(positions, layer(terms, scale, bias, 6, positions), gates),
    )[0]


def _fragments(weight: Tensor) -> Tensor:
    """(..., outputs, inputs) to mma's B operands: (..., steps of 16, tiles of 8, 32 lanes, 4)."""
    halves = weight.clamp(-65504, 65504).half()
    split = halves.unflatten(-1, (-1, 2, 4, 2)).unflatten(-5, (-1, 8))
    return torch.einsum("...ngkhqe->...kngqhe", split).flatten(-2).flatten(-3, -2)


def _stages(fragments: Tensor, bias: Tensor) -> Tensor:
    """(stages, up to 54, 32, 4) fragments and (stages, up to 128) biases, as bytes."""
    padded = functional.pad(fragments, (0, 0, 0, 0, 0, 54 - fragments.shape[1]))
    units = padded.unflatten(1, (27, 2)).transpose(2, 3)
    return _bytes(len(bias), units, functional.pad(bias, (0, 128 - bias.shape[1])))


def _for_tensor_cores(w: Mapping[str, Tensor], offset: float) -> Tensor:
    features = []
    for name in "conv1", "conv2", "conv3":
        stages = _fragments(w[f"{name}.weight"].unflatten(0, (2, 64))).reshape(-1, 32, 32, 4)
        bias = w[f"{name}.bias"].view(2, 64).repeat_interleave(len(stages) // 2, 0)
        features.append(_stages(stages, bias))

    # The kernel works in base 2, which leaves the weights as they are. It walks the window by
    # column of taps, then pair of pixel rows, then row of taps.
    weight = (
        w["products.weight"].view(POSITIONS, 72, 3, 3, 4, 16).permute(0, 1, 3, 4, 2, 5).flatten(2)
    )
    bias = weight.sum(2) * math.log2(TYPICAL_LIGHT + offset)
    products = _stages(_fragments(weight).reshape(-1, 54, 32, 4), bias.repeat_interleave(6, 0))

    gates = _fragments(w["gates.weight"].unflatten(0, (-1, 24))).flatten(1, 2)
    mix = _fragments(functional.pad(w["mix.weight"], (0, 8)).unflatten(0, (3, 24))).flatten(1, 2)
    colours = _stages(
        torch.cat([gates, mix.repeat(POSITIONS, 1, 1, 1)], 1),
        torch.cat(
            [w["gates.bias"].view(-1, 24), w["mix.bias"].view(3, 24).repeat(POSITIONS, 1)], 1
        ),
    )
    return _bytes(1, *features, _bytes(POSITIONS, products, colours))[0]
