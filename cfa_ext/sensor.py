"""The sensor layer (section 3.1 of the paper)."""

import math

import torch
from torch import Tensor, nn

from cfa_ext import ops, reference
from cfa_ext.pattern import FILTERS, MAX_SIDE, Pattern


class Sensor(nn.Module):
    """Measures one filter at each pixel: (N,3,H,W) to (N,1,H,W), in the sensor's units.

    `Sensor("GB/RG")` has that tile. `Sensor(size=(8, 8))` learns one: in training mode each site
    mixes the filters by softmax(alpha * logits), Equation 1, and raising `alpha` as training goes
    drives it to one of them. In eval mode it always takes the arg-max.
    """

    filters: Tensor

    def __init__(
        self, pattern: str | Pattern | None = None, size: tuple[int, int] = (8, 8)
    ) -> None:
        super().__init__()
        self.alpha: float | Tensor
        if pattern is None:
            if not all(1 <= side <= MAX_SIDE for side in size):
                raise ValueError(f"a tile's sides must be from 1 to {MAX_SIDE}")
            self.letters, self.alpha = "RGBW", 1.0
            logits = 0.1 * torch.randn(len(self.letters), *size)
        else:
            tile = Pattern.parse(pattern)
            self.letters, self.alpha = tile.letters, math.inf
            logits = torch.tensor(
                [[[float(a == b) for a in row] for row in tile.rows] for b in self.letters]
            )
        self.logits = nn.Parameter(logits, requires_grad=pattern is None)
        self.register_buffer("filters", torch.tensor([FILTERS[letter] for letter in self.letters]))

    def forward(
        self, scene: Tensor, noise: float = 0.0, generator: torch.Generator | None = None
    ) -> Tensor:
        """Filter, add Gaussian noise of deviation `noise`, clip to [0, 1] and select."""
        if not 0 <= noise < math.inf:
            raise ValueError(f"noise must be zero or more, not {noise}")

        if scene.dim() == 3:
            return self(scene[None], noise, generator)[0]

        def read(light: Tensor) -> Tensor:
            if noise:
                draws = torch.randn(light.shape, generator=generator, device=light.device)
                light = torch.add(light, draws, alpha=noise)
            return light.clamp(0, 1)

        light = (self.filters.to(scene.dtype) @ scene.flatten(2)).unflatten(2, scene.shape[2:])
        if self.is_soft:
            return self.select(read(light))
        return read(self.select(light))  # one draw a pixel, so every tile sees the same noise

    def select(self, light: Tensor, hard: bool = False) -> Tensor:
        """Sample the light behind each filter, (N,F,H,W), through the tile."""
        if hard or not self.is_soft:
            return ops.mosaic_sample(light, self.logits.detach(), math.inf)
        return ops.mosaic_sample(light, self.logits, self.alpha)

    @property
    def is_soft(self) -> bool:
        return self.training and self.logits.requires_grad

    @property
    def pattern(self) -> Pattern:
        """The hard tile."""
        sites = self.logits.argmax(0).tolist()
        return Pattern(tuple("".join(self.letters[i] for i in row) for row in sites))

    @property
    def period(self) -> tuple[int, int]:
        return self.logits.shape[1], self.logits.shape[2]

    def responses(self) -> Tensor:
        """The hard tile's response to each scene channel: (C,Ph,Pw)."""
        return self.filters[self.logits.argmax(0)].permute(2, 0, 1)

    def entropy(self) -> float:
        """The mean over sites, in nats, as in the paper's Figure 2."""
        alpha = self.alpha if self.logits.requires_grad else math.inf
        return (
            torch.special.entr(reference.selection(self.logits.detach(), alpha))
            .sum(0)
            .mean()
            .item()
        )

    def extra_repr(self) -> str:
        return str(self.pattern)
