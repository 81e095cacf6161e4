"""The paper's decoder in the coordinates that the fast recipe trains it in."""

from collections.abc import Iterable

import torch
from torch import Tensor

from cfa_ext import closed_form, ops
from cfa_ext.decoders import Decoder, PaperDecoder
from cfa_ext.decoders.base import as_rows

OFFSET = 0.05  # in the log: keeps noise in the dark from swinging it


class WhitenedDecoder(PaperDecoder):
    """Neighbouring pixels are so alike that plain gradients crawl; decorrelated, they do not."""

    window_whitener: Tensor
    block_whitener: Tensor

    def __init__(self, like: Decoder, examples: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Starts every proposal near the least-squares fit to `examples` of (mosaic, target)."""
        block = like.block
        super().__init__(block, offset=OFFSET, normalise=True, outputs=like.outputs)
        pixels, proposals = self.conv1.in_features, self.options["proposals"]
        rows = [as_rows(s, y, block) for s, y in examples]
        xx, yx = closed_form.moments(((x + OFFSET).log(), (y / 3 + OFFSET).log()) for x, y in rows)
        blocks, _ = closed_form.moments((x[:, :pixels], y[:, :0]) for x, y in rows)
        whitener = closed_form.whitener(xx, 3e-3)
        self.register_buffer("window_whitener", whitener.float())
        self.register_buffer("block_whitener", closed_form.whitener(blocks, 1e-3).float())
        self.to(xx.device)
        fit = torch.linalg.solve(whitener.T, closed_form.solve(xx, yx).T).T.float()
        with torch.no_grad():
            self.products.weight.normal_(std=0.0005).add_(fit.repeat_interleave(proposals, 0))
            self.mix.weight.copy_(3 * torch.eye(self.mix.in_features))
            self.mix.bias.fill_(-3 * OFFSET)
            self.gates.bias.fill_(1)

    def multiply(self, window: Tensor) -> Tensor:
        whitened = ops.dense(window, self.window_whitener, log_offset=self.offset)
        return ops.dense(whitened, self.products.weight, activation="exp")

    def gate(self, blocks: Tensor) -> Tensor:
        return super().gate(ops.dense(blocks, self.block_whitener))

    @torch.no_grad()
    def folded(self) -> PaperDecoder:
        """The same function as a plain decoder."""
        weights = self.state_dict()
        for name, basis in ("products", "window_whitener"), ("conv1", "block_whitener"):
            product = weights[f"{name}.weight"].double() @ weights.pop(basis).double()
            weights[f"{name}.weight"] = product.float()
        plain = PaperDecoder(**self.options).to(self.mix.weight.device)
        plain.load_state_dict(weights)
        return plain
