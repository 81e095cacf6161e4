"""The rule that a 16-bit path must meet, and the scene on which it is tried."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from cfa_ext.decoders.base import Decoder, Framing

LEAST_DECIBELS = 70


def probe_scenes(channels: int) -> Tensor:
    """Four small seeded scenes: smooth, sharp-edged, dark, and with clipped highlights."""
    generator = torch.Generator().manual_seed(0)

    def field(planes: int, cell: int, mode: str) -> Tensor:
        coarse = torch.rand(1, planes, 32 // cell, 64 // cell, generator=generator)
        return functional.interpolate(coarse, (32, 64), mode=mode)

    smooth = field(1, 4, "bilinear") * (0.4 + 0.6 * field(3, 16, "bilinear"))
    sharp = field(1, 2, "nearest") * (0.4 + 0.6 * field(3, 8, "nearest"))
    scenes = torch.cat([smooth, sharp, 0.03 * sharp, (4 * smooth).clamp(max=1)])
    spread = functional.interpolate(torch.eye(3)[None], channels, mode="linear")[0]
    return torch.einsum("nchw,cb->nbhw", scenes, spread)


def close_enough(
    decoder: Decoder, short: Callable[[Tensor, Framing], Tensor], probe: Tensor, framing: Framing
) -> bool:
    """Whether every frame meets the rule; warns if not, as the caller then takes a slower path."""
    aligned = replace(framing, shift=(0, 0))
    exact = decoder.in_pieces(decoder, probe, aligned)
    error = (short(probe, aligned) - exact).square().mean((1, 2, 3)).max().item()
    if error <= 10 ** (-LEAST_DECIBELS / 10):
        return True
    warnings.warn(
        f"this model runs in float32: in 16 bits it is {-10 * math.log10(error):.1f} dB from the "
        f"exact result, and precision 'fast' promises {LEAST_DECIBELS}",
        stacklevel=2,
    )
    return False
