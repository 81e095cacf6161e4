"""Least squares: the `linear` decoder, and the fast recipe's start."""

from collections.abc import Iterable

import torch
from torch import Tensor

from cfa_ext import kernels, ops


@kernels.matmul_precision("ieee")
def moments(pairs: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """The means of x x' and y x' over batches of rows (x, y), in float64."""
    count, total = 0, torch.zeros((), dtype=torch.float64)
    for x, y in pairs:
        # Centred in float32, so that what is small beside the mean survives.
        both = torch.cat([x, y], 1)
        mean = both.mean(0)
        centred = (both - mean).T.contiguous()
        products = ops.dense(centred, centred[: x.shape[1]]).double()
        total = total + products + len(x) * torch.outer(mean.double(), mean[: x.shape[1]].double())
        count += len(x)
    xx, yx = (total / count).split([total.shape[1], len(total) - total.shape[1]])
    return xx, yx


def solve(xx: Tensor, yx: Tensor) -> Tensor:
    """The weights that best predict y from x."""
    ridge = 1e-7 * xx.diagonal().mean() + 1e-12
    return torch.linalg.solve(xx + ridge * torch.eye(len(xx), device=xx.device), yx.T).T


def whitener(xx: Tensor, floor: float) -> Tensor:
    """Rows that take x to uncorrelated coordinates, of unit size where x varies over `floor`."""
    values, vectors = torch.linalg.eigh(xx)
    return (vectors * (values.clamp(min=0) + floor).rsqrt()).T.contiguous()
