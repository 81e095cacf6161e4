"""The sensor layer (section 3.1 of the paper)."""

import math

import torch
from torch import Tensor, nn

from cfa_ext import ops, reference
from cfa_ext.limits import Limits, Rules
from cfa_ext.optics import Optics
from cfa_ext.pattern import Pattern, check_size


class Sensor(nn.Module):
    """Measures one filter at each pixel: (N,C,H,W) to (N,1,H,W), in the sensor's units.

    `Sensor("GB/RG")` has that tile. `Sensor(size=(8, 8))` learns one: in training mode each site
    mixes the filters by softmax(alpha * logits), Equation 1, and raising `alpha` as training goes
    drives it to one of them. In eval mode it takes the likeliest tile that meets the `limits`.
    """

    filters: Tensor  # (F,C), with the exposure
    projection: Tensor | None

    def __init__(
        self,
        pattern: str | Pattern | None = None,
        size: tuple[int, int] = (8, 8),
        optics: Optics | None = None,
        limits: Limits | None = None,
    ) -> None:
        super().__init__()
        optics = optics or Optics()
        self.alpha: float | Tensor
        if pattern is None:
            check_size(size)
            self.optics, self.alpha = optics, 1.0
            self.rules = Rules(limits or Limits(), optics.letters, size)
            logits = 0.1 * torch.randn(self.rules.allowed.shape)
        else:
            if limits:
                raise ValueError("limits are for a learned tile, not a given one")
            tile = Pattern.parse(pattern, optics.letters)
            self.optics, self.alpha = optics.for_tile(tile), math.inf
            self.rules = Rules(Limits(), tile.letters, tile.period)
            logits = torch.tensor(
                [[[float(a == b) for a in row] for row in tile.rows] for b in tile.letters]
            )
        self.letters, self.limited = self.optics.letters, bool(limits)
        self.logits = nn.Parameter(logits, requires_grad=pattern is None)
        responses = torch.tensor(list(self.optics.filters.values()))
        self.register_buffer("filters", optics.exposure * responses)
        projection = torch.tensor(optics.target) if optics.target else None
        self.register_buffer("projection", projection, persistent=False)

    def forward(
        self, scene: Tensor, noise: float = 0.0, generator: torch.Generator | None = None
    ) -> Tensor:
        """Filter, add shot noise and read noise of deviation `noise`, clip to [0, 1] and select."""
        if not 0 <= noise < math.inf:
            raise ValueError(f"noise must be zero or more, not {noise}")
        if scene.dim() not in (3, 4) or scene.shape[-3] != self.optics.channels:
            raise ValueError(
                f"the sensor takes (N, {self.optics.channels}, H, W), not {tuple(scene.shape)}"
            )
        if scene.dim() == 3:
            return self(scene[None], noise, generator)[0]

        def read(light: Tensor) -> Tensor:
            if noise or self.optics.shot:
                draws = torch.randn(light.shape, generator=generator, device=light.device)
                if self.optics.shot:  # the floor keeps the root's gradient finite in the dark
                    draws = draws * (noise**2 + self.optics.shot * light.clamp(min=1e-9)).sqrt()
                light = torch.add(light, draws, alpha=1 if self.optics.shot else noise)
            return light.clamp(0, 1)

        if self.is_soft:
            return self.select(read(self.light(scene)))
        # One draw a pixel, so every tile sees the same noise.
        return read(self.select(self.light(scene)))

    def light(self, scene: Tensor) -> Tensor:
        """What passes each filter, (N,F,H,W)."""
        return _mix(self.filters, scene)

    def target(self, scene: Tensor) -> Tensor:
        """What a decoder is to recover: the scene, or its projection on the optics' curves."""
        return scene if self.projection is None else _mix(self.projection, scene).clamp(0, 1)

    def select(self, light: Tensor, hard: bool = False) -> Tensor:
        """Sample the light behind each filter, (N,F,H,W), through the tile."""
        return ops.mosaic_sample(light, *self._selector(hard or not self.is_soft))

    def _selector(self, hard: bool) -> tuple[Tensor, float | Tensor]:
        """Equation 1's logits by site, and its alpha."""
        if not self.limited:
            logits, alpha = (self.logits.detach(), math.inf) if hard else (self.logits, self.alpha)
            return self.rules.expand(logits), alpha
        if hard or (not isinstance(self.alpha, Tensor) and self.alpha == math.inf):
            return self.rules.expand(self._one_hot(self.choice())), math.inf
        return self.rules.expand(self.rules.soft(self.alpha * self.logits)), 1.0

    def choice(self) -> Tensor:
        """The index of each cell's filter in the hard tile."""
        return self.rules.hard(self.logits)

    def sites(self) -> Tensor:
        """The same for each site; a binned cell has four."""
        return self.rules.expand(self.choice())

    @torch.no_grad()
    def commit(self, choice: Tensor) -> None:
        self.logits.copy_(self._one_hot(choice))

    def freeze(self) -> None:
        """Stop learning. The logits' arg-max then meets the limits by itself."""
        self.commit(self.choice())
        self.logits.requires_grad_(False)
        self.limited = False

    def _one_hot(self, choice: Tensor) -> Tensor:
        return torch.zeros_like(self.logits).scatter_(0, choice[None], 1)

    @property
    def is_soft(self) -> bool:
        return self.training and self.logits.requires_grad

    @property
    def pattern(self) -> Pattern:
        """The hard tile."""
        sites = self.sites().tolist()
        return Pattern(tuple("".join(self.letters[i] for i in row) for row in sites))

    @property
    def period(self) -> tuple[int, int]:
        return self.rules.side * self.logits.shape[1], self.rules.side * self.logits.shape[2]

    @property
    def clips(self) -> bool:
        """Whether a white scene is too bright for one of the filters."""
        return self.optics.exposure * max(map(sum, self.optics.filters.values())) > 1.001

    def responses(self) -> Tensor:
        """The hard tile's response to each scene channel: (C,Ph,Pw)."""
        return self.filters[self.sites()].permute(2, 0, 1)

    @torch.no_grad()
    def entropy(self) -> float:
        """The mean over sites, in nats, as in the paper's Figure 2."""
        selection = reference.selection(*self._selector(not self.logits.requires_grad))
        return torch.special.entr(selection).sum(0).mean().item()

    def extra_repr(self) -> str:
        return str(self.pattern)


def _mix(weights: Tensor, scene: Tensor) -> Tensor:
    return (weights.to(scene) @ scene.flatten(-2)).unflatten(-1, scene.shape[-2:])
