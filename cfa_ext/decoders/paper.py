"""The paper's two-path reconstruction network (section 3.2 and Figure 1)."""

import math
import warnings
from collections.abc import Callable

from torch import Tensor, nn

from cfa_ext import ops, reference
from cfa_ext.decoders.base import Decoder, Framing, from_blocks, to_blocks, windows
from cfa_ext.decoders.fused import FusedKernel
from cfa_ext.decoders.packing import FEATURES, pack


class PaperDecoder(Decoder):
    """Estimates each block from the 3x3 blocks around it, as a gated sum of proposals.

    Every layer is a matrix. Inputs are ordered (block row, block column, pixel or feature), and
    the outputs of `products` and `gates` (pixel, colour, proposal).
    """

    kind = "paper"

    def __init__(
        self,
        block: tuple[int, int] = (8, 8),
        proposals: int | None = None,
        features: int = 128,
        offset: float = 1e-8,
        normalise: bool = False,
        outputs: int = 3,
    ) -> None:
        # The mix is square in a pixel's proposals, so a spectrum gets fewer for each band.
        proposals = proposals or max(4, 72 // max(outputs, 3))
        super().__init__(
            block,
            outputs,
            proposals=proposals,
            features=features,
            offset=offset,
            normalise=normalise,
        )
        self.offset, self.normalise = offset, normalise
        pixels, values = math.prod(block), outputs * proposals
        self.products = nn.Linear(9 * pixels, pixels * values, bias=False)
        self.mix = nn.Linear(values, values)
        self.conv1 = nn.Linear(pixels, features)
        self.conv2 = nn.Linear(4 * features, features)
        self.conv3 = nn.Linear(4 * features, features)
        self.gates = nn.Linear(features, pixels * values)
        if not self.products.weight.is_meta:  # there it would cost loading a second of imports
            nn.init.normal_(self.products.weight, std=1e-3)
        for layer in self.mix, self.conv1, self.conv2, self.conv3, self.gates:
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="linear")  # variance 1 / fan-in
            nn.init.zeros_(layer.bias)
        self.sizes = *self.block, outputs, proposals
        self.fused = FusedKernel()
        self.candidate = 0  # which compiled shape runs on a GPU

    def forward(self, s: Tensor) -> Tensor:
        blocks = to_blocks(s, self.block)
        proposals, gates = self.propose(blocks), self.gate(blocks)
        shape = (*gates.shape[:3], -1, self.options["proposals"])
        colours = ops.gate_sum(proposals.view(shape), gates.view(shape), self.normalise)
        return from_blocks(colours, self.block)

    def propose(self, blocks: Tensor) -> Tensor:
        """The first path: multiplicative, then linear, interpolation."""
        products = self.multiply(windows(blocks, 3)).unflatten(3, (-1, self.mix.in_features))
        return ops.dense(products, self.mix.weight, self.mix.bias)

    def multiply(self, window: Tensor) -> Tensor:
        return ops.log_linear(window, self.products.weight, self.offset)

    def gate(self, blocks: Tensor) -> Tensor:
        """The second path: convolutions that weigh the proposals."""
        x = blocks
        for layer, side in (self.conv1, 1), (self.conv2, 2), (self.conv3, 2), (self.gates, 1):
            x = ops.dense(windows(x, side), layer.weight, layer.bias, activation="relu")
        return x

    def pack(self, layout: str) -> Tensor:
        return pack(layout, {name: w.cpu() for name, w in self.state_dict().items()}, self.offset)

    def launch(self, mosaic: Tensor, f: Framing, packed: Tensor, fast: bool) -> Tensor:
        options = self.offset, self.normalise, fast, self.candidate, self.sizes
        return ops.reconstruct(mosaic, packed, f.period, f.shift, f.scale, *options)

    def reconstruct(
        self, mosaic: Tensor, framing: Framing, fast: bool, probe: Callable[[], Tensor]
    ) -> Tensor:
        if mosaic.is_cpu:
            fits = max(self.block) <= 16 and self.mix.in_features <= 1024
            fits &= self.conv1.out_features <= FEATURES
        else:
            fits = self.sizes == reference.PAPER_SIZES and self.conv1.out_features == FEATURES
        out = self.fused.run(self, mosaic, framing, fast, probe) if fits else None
        if fast and not fits:
            warnings.warn(
                f"this model runs on strips: no {mosaic.device.type} kernel fuses its sizes",
                stacklevel=2,
            )
        return super().reconstruct(mosaic, framing, fast, probe) if out is None else out
