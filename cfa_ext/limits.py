"""Manufacturing limits on a learned tile, and the nearest tile that meets them."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

BARRED = -1e4  # a logit that the soft-max never picks


@dataclass(frozen=True)
class Limits:
    """As `cfa train` takes them: `Limits(["0,0=R", "G./.."], ["W=8:24"], binnable=True)`."""

    pins: Sequence[str] = ()
    counts: Sequence[str] = ()
    binnable: bool = False

    def __post_init__(self) -> None:
        for name in "pins", "counts":
            given = vars(self)[name]
            texts = [given] if isinstance(given, str) else given
            vars(self)[name] = tuple("".join(text.upper().split()) for text in texts)

    def __bool__(self) -> bool:
        return bool(self.pins or self.counts or self.binnable)

    def pinned(self, size: tuple[int, int]) -> Iterator[tuple[int, int, str]]:
        """Each pinned site's row, column and letter."""
        for pin in self.pins:
            if site := re.fullmatch(r"(\d+),(\d+)=(\w)", pin):
                if int(site[1]) >= size[0] or int(site[2]) >= size[1]:
                    raise ValueError(f"the pin {pin} is outside the tile; sites count from 0")
                yield int(site[1]), int(site[2]), site[3]
                continue
            rows = pin.strip("/").split("/")
            if "/" not in pin or not rows[0] or len(set(map(len, rows))) > 1:
                raise ValueError(f"a pin is ROW,COLUMN=LETTER or rows such as G./.G, not {pin!r}")
            if size[0] % len(rows) or size[1] % len(rows[0]):
                raise ValueError(f"the pins {pin} do not divide a {size[0]}x{size[1]} tile")
            for y, x in itertools.product(*map(range, size)):
                if (letter := rows[y % len(rows)][x % len(rows[0])]) != ".":
                    yield y, x, letter

    def bounds(self) -> Iterator[tuple[str, int, float]]:
        """Each limited filter's letter, and its least and most sites."""
        for count in self.counts:
            if not (parts := re.fullmatch(r"(\w)=(?:(\d+)|(\d*):(\d*))", count)):
                raise ValueError(f"a count is such as W=8:24, W=:24, R=4: or G=16, not {count!r}")
            letter, exact, least, most = parts.groups()
            yield letter, int(exact or least or 0), float(exact or most or math.inf)


class Rules(nn.Module):
    """Limits, for one size and set of filters. A cell is a site, or a binnable block of four."""

    allowed: Tensor  # (filters, rows, columns) of cells
    least: Tensor
    most: Tensor

    def __init__(self, limits: Limits, letters: str, size: tuple[int, int]) -> None:
        super().__init__()
        self.side = side = 2 if limits.binnable else 1
        if size[0] % side or size[1] % side:
            raise ValueError(f"a binnable tile needs even sides, not {size[0]}x{size[1]}")
        allowed = torch.ones(len(letters), size[0] // side, size[1] // side, dtype=torch.bool)
        cells = allowed[0].numel()

        def index(letter: str) -> int:
            if letter not in letters:
                raise ValueError(f"a limit names {letter}; the filters are {', '.join(letters)}")
            return letters.index(letter)

        for y, x, letter in limits.pinned(size):
            cell = allowed[:, y // side, x // side]
            cell &= torch.arange(len(letters)) == index(letter)
            if not cell.any():
                where = "the 2x2 block of site" if side > 1 else "site"
                raise ValueError(f"{where} {y},{x} is pinned to two filters")
        least, most = (allowed & (allowed.sum(0) == 1)).sum((1, 2)).tolist(), [cells] * len(letters)
        for letter, low, high in limits.bounds():
            i = index(letter)
            least[i], most[i] = max(least[i], -(-low // side**2)), int(min(most[i], high / side**2))
            if least[i] > most[i]:
                raise ValueError(
                    f"the limits cannot be met: {letter} needs at least {least[i] * side**2} "
                    f"sites and may have at most {most[i] * side**2}"
                )
        if not sum(least) <= cells <= sum(most):
            word, total = ("need", sum(least)) if sum(least) > cells else ("allow", sum(most))
            raise ValueError(
                f"the limits cannot be met: they {word} {total * side**2} sites in all, "
                f"and the tile has {cells * side**2}"
            )
        self.counted = bool(limits.counts)
        self.register_buffer("allowed", allowed & (torch.tensor(most) > 0)[:, None, None], False)
        self.register_buffer("least", torch.tensor(least), False)
        self.register_buffer("most", torch.tensor(most), False)

    def variety(self) -> int:
        """The most filters that one tile can hold."""
        free = self.allowed[0].numel() - self.least.sum()
        return int((self.least > 0).sum() + min(free, ((self.least == 0) & (self.most > 0)).sum()))

    def expand(self, by_cell: Tensor) -> Tensor:
        """(..., rows, columns) of cells to that of sites."""
        *batch, rows, columns = by_cell.shape
        sites = by_cell[..., None, :, None].expand(*batch, rows, self.side, columns, self.side)
        return sites.reshape(*batch, rows * self.side, columns * self.side)

    def soft(self, logits: Tensor) -> Tensor:
        """Logits whose soft-max keeps the pins, and the counts in expectation."""
        logits = logits.masked_fill(~self.allowed, BARRED)
        low, high = (
            bound.clamp(min=1e-6).log()[:, None, None] for bound in (self.least, self.most)
        )
        price = torch.zeros_like(low)
        for _ in range(20 if self.counted else 0):  # Sinkhorn's scaling, between two bounds
            unpriced = (logits + price).log_softmax(0).logsumexp((1, 2), keepdim=True) - price
            price = torch.minimum((low - unpriced).relu(), high - unpriced).clamp(-100, 100)
        return logits + price

    def hard(self, logits: Tensor) -> Tensor:
        """Each cell's filter, in the tile that meets the limits with the largest sum of logits."""
        logits = logits.detach().double().nan_to_num().masked_fill(~self.allowed, -math.inf)
        choice = logits.argmax(0)
        if not self.counted or self.permit(choice):
            return choice
        from scipy.optimize import linear_sum_assignment  # slow to import, and rarely needed

        # Cells take places, of which each filter has `most`; the first `least` must be taken.
        owner = torch.repeat_interleave(self.most)
        rank = torch.cat([torch.arange(int(n), device=owner.device) for n in self.most])
        bonus = 1 + 2 * choice.numel() * logits[self.allowed].abs().max()
        worth = logits.flatten(1)[owner].T + bonus * (rank < self.least[owner])
        return owner[linear_sum_assignment(worth.cpu(), maximize=True)[1]].view_as(choice)

    def permit(self, choice: Tensor) -> bool:
        counts = choice.flatten().bincount(minlength=len(self.least))
        within = (self.least <= counts) & (counts <= self.most)
        return bool(within.all() and self.allowed.gather(0, choice[None]).all())
