"""A small residual network that corrects the linear decoder, for any tile."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from cfa_ext import ops
from cfa_ext.decoders.base import Decoder, Framing
from cfa_ext.decoders.fused import FusedKernel
from cfa_ext.decoders.linear import LinearDecoder
from cfa_ext.decoders.packing import pack_conv
from cfa_ext.decoders.precision import close_enough
from cfa_ext.stamps import weights_stamp

MISFIT_GAIN, OUTPUT_GAIN = 50.0, 0.02


class Convolution(nn.Module):
    """3x3, with its weight as a matrix, which is what the Muon optimiser takes."""

    def __init__(self, inputs: int, outputs: int, gain: float) -> None:
        super().__init__()
        bound = gain / math.sqrt(3 * inputs)
        self.weight = nn.Parameter(torch.empty(outputs, 9 * inputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.to(x.dtype).unflatten(1, (3, 3, -1))
        return ops.convolve(x, weight, self.bias.to(x.dtype))


class ConvDecoder(Decoder):
    """Works at half resolution on the linear estimate, and on how far each pixel's reading is
    from what that estimate predicts for its filter.

    `strongest` is the largest of the `responses`, and `clips` says that a filter can saturate.
    """

    kind = "conv"
    piece_blocks = 2500
    multiple = 2
    responses: Tensor
    opponent: Tensor

    def __init__(
        self,
        block: tuple[int, int] = (8, 8),
        channels: int = 48,
        depth: int = 4,
        outputs: int = 3,
        strongest: float = 1 / 3,
        clips: bool = False,
    ) -> None:
        super().__init__(
            block, outputs, channels=channels, depth=depth, strongest=strongest, clips=clips
        )
        self.sizes = *self.block, outputs, channels, depth
        self.strongest, self.ceiling = strongest, 1.0 if clips else math.inf
        self.linear = LinearDecoder(block, outputs).requires_grad_(False)
        self.register_buffer("responses", torch.zeros(outputs, *block))  # of each pixel's filter
        self.register_buffer("opponent", _opponent(outputs))
        self.stem = Convolution(16 * outputs, channels, 0.7)
        self.body = nn.ModuleList(
            nn.Sequential(
                Convolution(channels, channels, 1.4),
                nn.ReLU(),
                Convolution(channels, channels, 0.3),
            )
            for _ in range(depth)
        )
        self.head = Convolution(channels, 4 * outputs, 0.0)
        self.reach = 2 * (2 * depth + 2) + 2
        self.fused = FusedKernel()
        self._verdict: tuple[object, bool] = None, False

    @classmethod
    def patch(cls, block: tuple[int, int]) -> tuple[int, int]:
        blocks = max(4, min(8, 64 // max(block)))
        return blocks * block[0], blocks * block[1]

    @property
    def layers(self) -> list[Convolution]:
        return [layer for layer in self.modules() if isinstance(layer, Convolution)]

    def forward(self, s: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """`dtype` is that of the correction; the linear estimate keeps the input's."""
        estimate = self.linear(s)
        rows, columns = (estimate.shape[2 + a] // self.block[a] for a in (0, 1))
        responses, gains, marks = self._tables().repeat(1, 1, rows, columns)
        misfit = self.crop(s) - (estimate * responses).sum(1, keepdim=True).clamp(max=self.ceiling)
        opponent = torch.einsum("oc,nchw->nohw", self.opponent, estimate)
        detail = opponent - functional.avg_pool2d(opponent, 3, 1, 1, count_include_pad=False)
        planes = 4 * estimate - 1, detail, misfit * gains, marks.expand_as(estimate)
        x = torch.cat([plane.to(dtype or s.dtype) for plane in planes], 1)
        x = functional.pixel_unshuffle(x, 2).contiguous(memory_format=torch.channels_last)
        x = self.stem(x)
        for layers in self.body:
            x = x + layers(x)
        return torch.add(estimate, functional.pixel_shuffle(self.head(x), 2), alpha=OUTPUT_GAIN)

    def _tables(self) -> Tensor:
        """For each output and site: the response, the misfit's gain, and a mark of the filter."""
        relative = self.responses / self.strongest
        return torch.stack([self.responses, MISFIT_GAIN * relative, relative - 0.5])

    def pack(self, layout: str) -> Tensor:
        layers: list[tuple[Tensor, Tensor]] = [(layer.weight, layer.bias) for layer in self.layers]
        layers[-1] = OUTPUT_GAIN * self.head.weight, OUTPUT_GAIN * self.head.bias
        tables = self._tables(), self.opponent, torch.tensor(self.ceiling)
        linear = self.linear.weight, self.linear.bias
        return pack_conv(layout == "int16", self.block, linear, tables, layers)

    def launch(self, mosaic: Tensor, f: Framing, packed: Tensor, fast: bool) -> Tensor:
        return ops.reconstruct_conv(mosaic, packed, f.period, f.shift, f.scale, self.sizes, fast)

    def reconstruct(
        self, mosaic: Tensor, framing: Framing, fast: bool, probe: Callable[[], Tensor]
    ) -> Tensor:
        if (
            mosaic.is_cpu
            and (out := self.fused.run(self, mosaic, framing, fast, probe)) is not None
        ):
            return out

        half = functools.partial(self.in_pieces, lambda s: self(s, torch.float16))
        if fast and self._verdict[0] != (stamp := weights_stamp(self)):
            self._verdict = stamp, close_enough(self, half, probe(), framing)
        if fast and self._verdict[1]:
            return half(mosaic, framing)
        return self.in_pieces(self, mosaic, framing)


def _opponent(outputs: int) -> Tensor:
    """Luma and chromas, each with a gain that brings its fine detail to about unit size."""
    if outputs == 3:
        return torch.tensor([[5.0, 5, 5], [40, 0, -40], [-20, 40, -20]])
    order = torch.arange(outputs, device="cpu")
    cosines = torch.cos(math.pi * order[:, None] * (order + 0.5) / outputs)
    return cosines * torch.where(order > 0, 120, 15)[:, None] / outputs
