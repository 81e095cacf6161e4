"""What every decoder shares: the grid of blocks, and decoding a frame piece by piece."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from cfa_ext import kernels, reference


def to_blocks(image: Tensor, block: tuple[int, int]) -> Tensor:
    """(N,C,H,W) to (N, rows, columns, the block's pixels * C)."""
    tiled = image.unflatten(3, (-1, block[1])).unflatten(2, (-1, block[0]))
    return tiled.permute(0, 2, 4, 3, 5, 1).flatten(3)


def from_blocks(blocks: Tensor, block: tuple[int, int]) -> Tensor:
    """The inverse of `to_blocks`."""
    return blocks.unflatten(3, (*block, -1)).permute(0, 5, 1, 3, 2, 4).flatten(4).flatten(2, 3)


def windows(blocks: Tensor, side: int) -> Tensor:
    """Each side x side group of neighbouring blocks, joined in reading order."""
    if side == 1:
        return blocks
    batch, rows, columns, _ = blocks.shape
    if rows == columns == side:  # a training patch: no copy
        return blocks.reshape(batch, 1, 1, -1)
    rows, columns = rows - side + 1, columns - side + 1
    return torch.cat(
        [blocks[:, y : y + rows, x : x + columns] for y in range(side) for x in range(side)], 3
    )


def as_rows(s: Tensor, target: Tensor, block: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Patches of 3x3 blocks and their centres' targets, a row each, for least squares."""
    return windows(to_blocks(s, block), 3).flatten(1), to_blocks(target, block).flatten(1)


@dataclass(frozen=True)
class Framing:
    """How a user's mosaic relates to what a decoder was trained on."""

    period: tuple[int, int]
    shift: tuple[int, int]  # the tile's site at the mosaic's first pixel
    scale: float  # to the sensor's units


class Decoder(nn.Module):
    """`forward` takes whole blocks of sensor values, (N,1,H,W), and drops one all round."""

    kind: ClassVar[str]
    multiple: ClassVar[int] = 1  # of which the block's sides must be
    piece_blocks: ClassVar[int] = 256  # how many to decode at once; bounds the memory

    def __init__(self, block: tuple[int, int], outputs: int = 3, **options: Any) -> None:
        super().__init__()
        self.block, self.outputs = (block[0], block[1]), outputs
        self.options = {"block": self.block, "outputs": outputs, **options}  # these rebuild it
        self.reach = 0  # how many pixels of `forward`'s output feel its edge

    @classmethod
    def block_for(cls, period: tuple[int, int]) -> tuple[int, int]:
        """The whole number of tiles that comes nearest to the paper's 8x8."""
        sides = (math.lcm(side, cls.multiple) for side in period)
        height, width = (side * max(1, round(8 / side)) for side in sides)
        return height, width

    @classmethod
    def patch(cls, block: tuple[int, int]) -> tuple[int, int]:
        """The size of those that it trains on."""
        return 3 * block[0], 3 * block[1]

    def crop(self, image: Tensor) -> Tensor:
        """The part of `image` that `forward` estimates."""
        return image[..., self.block[0] : -self.block[0], self.block[1] : -self.block[1]]

    def reconstruct(
        self, mosaic: Tensor, framing: Framing, fast: bool, probe: Callable[[], Tensor]
    ) -> Tensor:
        """Whole frames, clipped. A decoder with a 16-bit path checks it on `probe()` first."""
        return self.in_pieces(self, mosaic, framing)

    def pack(self, layout: str) -> Tensor:
        """For a decoder with a fused kernel: its weights, as that kernel reads them."""
        raise NotImplementedError

    def launch(self, mosaic: Tensor, f: Framing, packed: Tensor, fast: bool) -> Tensor:
        """Runs that kernel."""
        raise NotImplementedError

    @kernels.matmul_precision("ieee")
    def in_pieces(
        self, decode: Callable[[Tensor], Tensor], mosaic: Tensor, framing: Framing, budget: int = 0
    ) -> Tensor:
        """Applies `decode`, which acts like `forward`, to at most `budget` blocks at a time."""
        batch, _, height, width = mosaic.shape
        budget = budget or self.piece_blocks * (1 if mosaic.is_cpu else 3)
        down, across = (
            math.ceil((mosaic.shape[2 + a] + framing.shift[a]) / self.block[a]) for a in (0, 1)
        )
        # Near-square pieces of equal size spend the least on margins.
        columns = math.ceil(across / math.ceil(across / max(math.isqrt(budget), budget // down)))
        rows = math.ceil(down / math.ceil(down / (budget // columns)))
        images = budget // (rows * columns)

        def spans(axis: int, count: int, step: int) -> list[tuple[Tensor, slice, slice]]:
            size, shift = mosaic.shape[2 + axis], framing.shift[axis]
            block = self.block[axis]
            spare = math.ceil(self.reach / block) * block
            result = []
            for first in range(0, count, step):
                start, stop = first * block, min(first + step, count) * block
                grid = torch.arange(
                    start - spare - block, stop + spare + block, device=mosaic.device
                )
                low, high = max(start, shift), min(stop, size + shift)
                source = reference.source_pixels(grid, size, framing.period[axis], shift)
                result.append(
                    (
                        source,
                        slice(low - start + spare, high - start + spare),
                        slice(low - shift, high - shift),
                    )
                )
            return result

        out = mosaic.new_empty(batch, self.outputs, height, width)
        vertical, horizontal = spans(0, down, rows), spans(1, across, columns)
        for n in range(0, batch, images):
            for ys, from_y, to_y in vertical:
                for xs, from_x, to_x in horizontal:
                    piece = (
                        mosaic[n : n + images, :, ys[:, None], xs].mul_(framing.scale).clamp_(0, 1)
                    )
                    out[n : n + images, :, to_y, to_x] = decode(piece)[..., from_y, from_x]
        return out.clamp_(0, 1)
