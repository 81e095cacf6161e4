"""A small residual network that corrects the linear decoder, for any tile."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from cfa_ext.decoders.base import Decoder, Framing, weights_stamp
from cfa_ext.decoders.linear import LinearDecoder
from cfa_ext.decoders.precision import close_enough

# Luma and two chromas, each with a gain that brings its fine detail to about unit size.
OPPONENT = (5.0, 5.0, 5.0), (40.0, 0.0, -40.0), (-20.0, 40.0, -20.0)
MISFIT_GAIN, OUTPUT_GAIN = 150.0, 0.02


class Convolution(nn.Module):
    """3x3, with its weight as a matrix, which is what the Muon optimiser takes."""

    def __init__(self, inputs: int, outputs: int, gain: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(
            torch.empty(outputs, 9 * inputs).uniform_(-1, 1) * (gain / math.sqrt(3 * inputs))
        )
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        kernel = self.weight.to(x.dtype).unflatten(1, (3, 3, -1)).permute(0, 3, 1, 2)
        return functional.conv2d(x, kernel, self.bias.to(x.dtype), padding=1)


class ConvDecoder(Decoder):
    """Works at half resolution on the linear estimate, and on how far each pixel's reading is
    from what that estimate predicts for its filter."""

    kind = "conv"
    piece_blocks = 2500
    multiple = 2
    training_blocks = 8
    responses: Tensor
    opponent: Tensor

    def __init__(self, block: tuple[int, int] = (8, 8), channels: int = 48, depth: int = 4) -> None:
        super().__init__(block, channels=channels, depth=depth)
        self.linear = LinearDecoder(block).requires_grad_(False)
        self.register_buffer("responses", torch.zeros(3, *block))  # of each pixel's filter
        self.register_buffer("opponent", torch.tensor(OPPONENT))
        self.stem = Convolution(48, channels, 0.7)
        self.body = nn.ModuleList(
            nn.Sequential(
                Convolution(channels, channels, 1.4),
                nn.ReLU(True),
                Convolution(channels, channels, 0.3),
            )
            for _ in range(depth)
        )
        self.head = Convolution(channels, 12, 0.0)
        self.reach = 2 * (2 * depth + 2) + 2
        self._verdict: tuple[object, bool] = None, False

    def forward(self, s: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """`dtype` is that of the correction; the linear estimate keeps the input's."""
        estimate = self.linear(s)
        rows, columns = (estimate.shape[2 + a] // self.block[a] for a in (0, 1))
        responses = self.responses.repeat(1, rows, columns)
        misfit = self.crop(s) - (estimate * responses).sum(1, keepdim=True)
        opponent = torch.einsum("oc,nchw->nohw", self.opponent, estimate)
        detail = opponent - functional.avg_pool2d(opponent, 3, 1, 1, count_include_pad=False)
        planes = (
            4 * estimate - 1,
            detail,
            MISFIT_GAIN * misfit * responses,
            (3 * responses - 0.5).expand_as(estimate),
        )
        x = torch.cat([plane.to(dtype or s.dtype) for plane in planes], 1)
        x = functional.pixel_unshuffle(x, 2).contiguous(memory_format=torch.channels_last)
        x = self.stem(x)
        for layers in self.body:
            x = layers(x).add_(x)
        return torch.add(estimate, functional.pixel_shuffle(self.head(x), 2), alpha=OUTPUT_GAIN)

    def reconstruct(
        self, mosaic: Tensor, framing: Framing, fast: bool, probe: Callable[[], Tensor]
    ) -> Tensor:
        def run(frames: Tensor, framing: Framing, dtype: torch.dtype | None) -> Tensor:
            return self.in_pieces(lambda s: self(s, dtype), frames, framing)

        # The CPU has only bfloat16, which ends about 64 dB from float32: short of the rule.
        short = torch.float16 if fast and mosaic.is_cuda else None
        if short and self._verdict[0] != (stamp := weights_stamp(self)):
            frames, aligned = probe(), replace(framing, shift=(0, 0))
            self._verdict = (
                stamp,
                close_enough(run(frames, aligned, short), run(frames, aligned, None)),
            )
        return run(mosaic, framing, short if self._verdict[1] else None)
