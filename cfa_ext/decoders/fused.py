"""Runs a decoder on its fused kernel, packing its weights once per device."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from cfa_ext import kernels
from cfa_ext.decoders.base import Decoder, Framing, weights_stamp
from cfa_ext.decoders.precision import close_enough


class FusedKernel:
    def __init__(self) -> None:
        self.stamp: object = None
        self.packed: dict[str, Tensor | None] = {}  # by layout; None if it failed the probe

    def run(
        self,
        decoder: Decoder,
        mosaic: Tensor,
        framing: Framing,
        fast: bool,
        probe: Callable[[], Tensor],
    ) -> Tensor | None:
        """The frames, or None if the device has no fused kernel that is precise enough."""
        stamp = weights_stamp(decoder)
        if stamp != self.stamp:
            self.stamp, self.packed = stamp, {}
        for short in (True, False) if fast else (False,):
            layout = kernels.layout(mosaic.device, short)
            if layout and layout not in self.packed:
                blob = decoder.pack(layout).to(mosaic.device)
                passed = not short or _passes(decoder, blob, probe(), framing)
                self.packed[layout] = blob if passed else None
            if (packed := self.packed.get(layout)) is not None:
                return decoder.launch(mosaic, packed, framing, short)
        return None


def _passes(decoder: Decoder, packed: Tensor, frames: Tensor, framing: Framing) -> bool:
    aligned = replace(framing, shift=(0, 0))
    exact = decoder.in_pieces(decoder, frames, aligned)
    return close_enough(decoder.launch(frames, packed, aligned, True), exact)
