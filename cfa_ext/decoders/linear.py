"""The traditional baseline: the best linear map from a window to its central block."""

import itertools
import math

import torch
from torch import Tensor, nn

from cfa_ext import ops
from cfa_ext.decoders.base import Decoder, from_blocks, to_blocks, windows


class LinearDecoder(Decoder):
    kind = "linear"

    def __init__(self, block: tuple[int, int] = (8, 8), outputs: int = 3) -> None:
        super().__init__(block, outputs)
        self.weight = nn.Parameter(torch.zeros(outputs * math.prod(block), 9 * math.prod(block)))
        self.bias = nn.Parameter(torch.zeros(outputs * math.prod(block)))

    def forward(self, s: Tensor) -> Tensor:
        window = windows(to_blocks(s, self.block), 3)
        return from_blocks(ops.dense(window, self.weight, self.bias), self.block)

    @torch.no_grad()
    def repeat(self, part: "LinearDecoder") -> None:
        """Takes on the map of `part`, whose block divides this one's."""
        (height, width), (rows, columns) = self.block, part.block
        taps = part.weight.view(rows, columns, -1, 3, 3, rows, columns).transpose(4, 5)
        weight = self.weight.new_zeros(height, width, self.outputs, 3 * height, 3 * width)
        for y, x in itertools.product(range(0, height, rows), range(0, width, columns)):
            window = weight[
                y : y + rows, x : x + columns, :, height + y - rows :, width + x - columns :
            ]
            window[..., : 3 * rows, : 3 * columns] = taps.flatten(5).flatten(3, 4)
        self.weight.copy_(to_blocks(weight.flatten(0, 2)[:, None], self.block).flatten(1))
        bias = part.bias.view(rows, columns, -1).repeat(height // rows, width // columns, 1)
        self.bias.copy_(bias.flatten())
