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


def pack(layout: str, weights: Mapping[str, Tensor], offset: float) -> Tensor:
    """Bytes for `ops.reconstruct`, from a `PaperDecoder`'s state on the CPU."""
    weights = {name: w.float() for name, w in weights.items()}
    if layout == "fragments":
        return _for_tensor_cores(weights, offset)
    return _for_cpu(weights, offset, layout == "int16")


def _bytes(rows: int, *parts: Tensor) -> Tensor:
    return torch.cat([part.reshape(rows, -1).contiguous().view(torch.uint8) for part in parts], 1)


def _quantise(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Integer rows and their units, as fine as allows no int32 sum to overflow."""
    largest_sum = (2**31 - 1) // (QUANTUM + 1) - weight.shape[1]  # less what rounding may add
    size = weight.abs()
    unit = torch.maximum(size.amax(1) / 32767, size.sum(1) / largest_sum).clamp(min=1e-30)
    return (weight / unit[:, None]).round_(), unit


def _for_cpu(w: Mapping[str, Tensor], offset: float, pairs: bool) -> Tensor:
    def layer(
        weight: Tensor, bias: Tensor, group: int, copies: int = 1, unit: Tensor | None = None
    ) -> Tensor:
        words = weight if unit is None else weight.short().view(torch.int32)
        grouped = words.unflatten(0, (-1, group)).transpose(1, 2)
        return _bytes(copies, grouped, torch.ones_like(bias) if unit is None else unit, bias)

    shared = [
        layer(w[f"{name}.weight"], w[f"{name}.bias"], group)
        for name, group in (("conv1", 4), ("conv2", 4), ("conv3", 4), ("mix", 6))
    ]
    products, gates = w["products.weight"], w["gates.weight"]
    bias, product_unit, gate_unit = torch.zeros(len(products)), None, None
    if pairs:
        low, high, typical = (math.log(light + offset) for light in (0, 1, TYPICAL_LIGHT))
        total = products.sum(1)
        products, unit = _quantise(products)
        bias = total * typical + products.sum(1) * unit * ((low + high) / 2 - typical)
        product_unit = unit * (high - low) / (2 * QUANTUM)
        gates, gate_unit = _quantise(gates)
    by_position = _bytes(
        POSITIONS,
        layer(products, bias, 6, POSITIONS, product_unit),
        layer(gates, w["gates.bias"], 6, POSITIONS, gate_unit),
    )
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
