"""The plain PyTorch twin of each op in `cfa_ext.ops`: its definition, and the tests' oracle."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

GATE_FLOOR = 1e-3
PAPER_SIZES = 8, 8, 3, 24  # a block's height and width, outputs, and proposals


def selection(logits: Tensor, alpha: float | Tensor) -> Tensor:
    """Equation 1: each site's weights over the channels."""
    if not isinstance(alpha, Tensor) and alpha == math.inf:
        hard = torch.zeros_like(logits).scatter(0, logits.argmax(0, keepdim=True), 1)
        return hard + 0 * logits.nan_to_num(0, 0, 0)  # the gradient is zero, not absent
    return torch.softmax(alpha * logits, dim=0)


def mosaic_sample(x: Tensor, logits: Tensor, alpha: float | Tensor) -> Tensor:
    height, width = x.shape[2:]
    repeats = -(-height // logits.shape[1]), -(-width // logits.shape[2])
    tiled = selection(logits, alpha).repeat(1, *repeats)[:, :height, :width]
    return (x * tiled).sum(1, keepdim=True)


def dense(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    log_offset: float | None = None,
    activation: str = "none",
) -> Tensor:
    y = functional.linear(x if log_offset is None else torch.log(x + log_offset), weight, bias)
    return y.exp() if activation == "exp" else y.relu() if activation == "relu" else y


def log_linear(x: Tensor, weight: Tensor, offset: float) -> Tensor:
    return dense(x, weight, None, offset, "exp")


def convolve(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.conv2d(x, weight.permute(0, 3, 1, 2), bias, padding=1)


def gate_sum(proposals: Tensor, gates: Tensor, normalise: bool = False) -> Tensor:
    if not normalise:
        return (gates * proposals).sum(-1)
    gates = gates + GATE_FLOOR
    return (gates * proposals).sum(-1) / gates.sum(-1)


def source_pixels(grid: Tensor, size: int, period: int, shift: int) -> Tensor:
    """The frame's pixel behind each coordinate of the block grid: padding is by whole periods."""
    i = grid - shift
    return torch.where(
        i < 0, i % period, torch.where(i < size, i, size - 1 - (size - 1 - i) % period)
    )


def decode(
    s: Tensor,
    weights: Mapping[str, Tensor],
    offset: float,
    normalise: bool,
    sizes: tuple[int, int, int, int] = PAPER_SIZES,
) -> Tensor:
    """The paper's decoder as convolutions over blocks; it drops one block all round."""
    down, across, outputs, proposals = sizes

    def convolve(x: Tensor, name: str, taps: int) -> Tensor:
        kernel = weights[f"{name}.weight"].unflatten(1, (taps, taps, -1)).permute(0, 3, 1, 2)
        return functional.conv2d(x, kernel, weights.get(f"{name}.bias"))

    tiled = s[:, 0].unflatten(2, (-1, across)).unflatten(1, (-1, down))
    blocks = tiled.transpose(2, 3).flatten(3).permute(0, 3, 1, 2)
    products = convolve(torch.log(blocks + offset), "products", 3).exp().permute(0, 2, 3, 1)
    by_pixel = products.unflatten(3, (down, across, -1))
    mixed = dense(by_pixel, weights["mix.weight"], weights["mix.bias"])
    features = blocks
    for name, taps in ("conv1", 1), ("conv2", 2), ("conv3", 2):
        features = convolve(features, name, taps).relu()
    gates = convolve(features, "gates", 1).relu().permute(0, 2, 3, 1)
    out = gate_sum(mixed.unflatten(5, (outputs, proposals)), gates.unflatten(3, sizes), normalise)
    return out.permute(0, 5, 1, 3, 2, 4).flatten(4).flatten(2, 3)


def reconstruct(
    mosaic: Tensor,
    weights: Mapping[str, Tensor],
    period: tuple[int, int],
    shift: tuple[int, int],
    scale: float,
    offset: float,
    normalise: bool,
    sizes: tuple[int, int, int, int] = PAPER_SIZES,
) -> Tensor:
    """Takes the decoder's `state_dict()` where the op takes packed weights."""
    height, width = mosaic.shape[2:]
    s = (mosaic * scale).clamp(0, 1)
    for axis, (size, block) in enumerate(zip((height, width), sizes, strict=False)):
        end = (math.ceil((size + shift[axis]) / block) + 1) * block
        grid = torch.arange(-block, end, device=s.device)
        s = s.index_select(2 + axis, source_pixels(grid, size, period[axis], shift[axis]))
    out = decode(s, weights, offset, normalise, sizes).clamp(0, 1)
    return out[..., shift[0] : shift[0] + height, shift[1] : shift[1] + width]


def _draw(key: Tensor, counter: Tensor | int) -> Tensor:
    h = (key + (counter + 1) * 0x9E3779B9) & 0xFFFFFFFF
    h = ((h ^ (h >> 16)) * 0x85EBCA6B) & 0xFFFFFFFF
    h = ((h ^ (h >> 13)) * 0xC2B2AE35) & 0xFFFFFFFF
    return h ^ (h >> 16)


def _uniform(key: Tensor, counter: Tensor | int) -> Tensor:
    return ((_draw(key, counter) >> 9) + 0.5) / 2**23


def cut_patches(
    pixels: Tensor,
    images: Tensor,
    filters: Tensor,
    step: Tensor,
    seed: int,
    shape: tuple[int, int, int],
    noise: tuple[float, float],
    jitter: float = 0.0,
    shot: float = 0.0,
) -> tuple[Tensor, Tensor]:
    batch, height, width = shape
    channels = filters.shape[1]

    def count(n: int, axis: int) -> Tensor:
        return torch.arange(n, device=step.device).view([n if d == axis else 1 for d in range(4)])

    first = _draw(torch.zeros_like(step) + ((seed ^ (seed >> 32)) & 0xFFFFFFFF), 0)
    key = _draw(_draw(first, step), count(batch, 0))
    start, rows, columns = images[_draw(key, 0) % len(images)].unbind(-1)
    flips, y, x = _draw(key, 3), count(height, 2), count(width, 3)
    if height == width:
        y, x = torch.where(flips & 4 > 0, x, y), torch.where(flips & 4 > 0, y, x)
    y = _draw(key, 1) % (rows - height + 1) + torch.where(flips & 1 > 0, height - 1 - y, y)
    x = _draw(key, 2) % (columns - width + 1) + torch.where(flips & 2 > 0, width - 1 - x, x)
    at = start + (y * columns + x) * channels + count(channels, 1)
    scene = (pixels.view(torch.int16)[at].int() & 0xFFFF) / 65535

    if jitter:
        at = 2 * count(channels, 1) / max(channels - 1, 1)
        balance = sum((1 - (at - i).abs()).relu() * _uniform(key, 8 + i) for i in range(3))
        gain = torch.exp(-jitter * (1.5 * _uniform(key, 6) + 0.7 * balance))
        extra = jitter * (_uniform(key, 7) - 0.7) * (scene - scene.mean(1, keepdim=True))
        scene = (gain * (scene + extra)).clamp(0, 1)

    light = torch.einsum("fc,nchw->nfhw", filters, scene)
    noise_key = _draw(key, 5)
    element = (count(len(filters), 1) * height + count(height, 2)) * width + count(width, 3)
    radius = torch.sqrt(-2 * torch.log(_uniform(noise_key, 2 * element)))
    gaussian = radius * torch.sin(math.pi * (_uniform(noise_key, 2 * element + 1) - 0.5))
    sigma = noise[0] + (noise[1] - noise[0]) * _uniform(key, 4)
    return scene, (light + (sigma**2 + shot * light.relu()).sqrt() * gaussian).clamp(0, 1)
