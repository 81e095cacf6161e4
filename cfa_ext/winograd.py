"""What Winograd's convolutions do to a filter's taps. The kernels transform the pixels."""

import functools
import math

import torch

PAD = 16  # the kernels take channels in multiples of this

_matrix = functools.partial(torch.tensor, dtype=torch.float32, device="cpu")
_POINTS = 0, 2 / 3, -2 / 3, 1.5, -1.5  # those of csrc/cpu/winograd.h

# F(2, 3) and F(4, 3), as (terms, taps).
NARROW = _matrix([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2
WIDE = _matrix(
    [[p**k / math.prod(p - q for q in _POINTS if q != p) for k in range(3)] for p in _POINTS]
    + [[0, 0, 1]]
)
