"""The Muon optimiser (Jordan et al., 2024): momentum, made nearly orthogonal.

torch's own iterates in bfloat16, which most processors emulate, and reads its rate on the host.
"""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

QUINTIC, ITERATIONS = (3.4445, -4.7750, 2.0315), 5  # takes singular values to between 0.7 and 1.2


class Muon(torch.optim.Optimizer):
    """For matrices. Updates have the size of Adam's, so that rates carry over."""

    def __init__(self, weights: Iterable[Tensor], lr: float, decay: float, momentum: float) -> None:
        super().__init__(weights, {"lr": lr})
        self.decay, self.momentum = decay, momentum

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        alike = defaultdict(list)
        for weight in group["params"]:
            state = self.state[weight]
            if not state:
                state["momentum_buffer"] = torch.zeros_like(weight)
            mean = state["momentum_buffer"].lerp_(weight.grad, 1 - self.momentum)
            alike[weight.shape].append((weight, weight.grad.lerp(mean, self.momentum)))
        for shape, pairs in alike.items():
            weights, directions = zip(*pairs, strict=True)
            updates = 0.2 * math.sqrt(max(shape)) * _orthogonal(torch.stack(directions))
            for weight, update in zip(weights, updates, strict=True):
                weight.sub_(group["lr"] * update.add_(weight, alpha=self.decay))


def _orthogonal(x: Tensor) -> Tensor:
    """Newton-Schulz iteration on a batch of matrices."""
    if x.shape[1] > x.shape[2]:
        return _orthogonal(x.mT).mT
    a, b, c = QUINTIC
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-7)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
