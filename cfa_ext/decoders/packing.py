"""Lays out the paper decoder's weights as the fused kernels read them.

`float32` and `int16` mirror `Weights` in csrc/cpu/reconstruct.h; `fragments` mirrors the stages of
csrc/cuda/weight_ring.cuh.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

QUANTUM = 8191  # the CPU kernel's largest 16-bit activation
TYPICAL_LIGHT = 0.1  # rounding the log layer's weights costs nothing at this level
POSITIONS = 64
WINOGRAD = torch.tensor([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2  # F(2, 3) on the taps


def pack(layout: str, weights: Mapping[str, Tensor], offset: float) -> Tensor:
    """Bytes for `ops.reconstruct`, from a `PaperDecoder`'s state on the CPU."""
    weights = {name: w.float() for name, w in weights.items()}
    if layout == "fragments":
        return _for_tensor_cores(weights, offset)
    return _for_cpu(weights, offset, layout == "int16")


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
    def layer(weight: Tensor, unit: Tensor | None, bias: Tensor, group: int, copies: int) -> Tensor:
        words = weight if unit is None else weight.short().view(torch.int32)
        grouped = words.unflatten(0, (-1, group)).transpose(1, 2)
        return _bytes(copies, grouped, torch.ones_like(bias) if unit is None else unit, bias)

    def plain(name: str, group: int, copies: int = 1, short: bool = pairs) -> Tensor:
        weight = w[f"{name}.weight"]
        weight, unit = _quantise(weight, weight.abs().sum(1)) if short else (weight, None)
        return layer(weight, unit, w[f"{name}.bias"], group, copies)

    taps = w["products.weight"]
    terms = (torch.kron(WINOGRAD, WINOGRAD) @ taps.unflatten(1, (9, 64))).flatten(1)
    bias, scale = torch.zeros(len(taps)), None
    if pairs:
        low, high, typical = (math.log(light + offset) for light in (0, 1, TYPICAL_LIGHT))
        terms, unit = _quantise(terms, taps.abs().sum(1))
        gain = 4 * terms.unflatten(1, (16, 64))[:, 5].sum(1) * unit  # only term 5 sees a constant
        bias = taps.sum(1) * typical + gain * ((low + high) / 2 - typical)
        scale = unit * (high - low) / (2 * QUANTUM)
    by_position = _bytes(
        POSITIONS, layer(terms, scale, bias, 6, POSITIONS), plain("gates", 6, POSITIONS)
    )
    shared = plain("conv1", 8, short=False), plain("conv2", 8), plain("conv3", 8), plain("mix", 6)
    return _bytes(1, *shared, by_position)[0]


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
