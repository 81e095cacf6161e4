"""The traditional baseline: the best linear map from a window to its central block."""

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
