"""Runs a decoder on its fused kernel, packing its weights once per device."""

import functools
from collections.abc import Callable

from torch import Tensor

from cfa_ext import kernels
from cfa_ext.decoders.base import Decoder, Framing
from cfa_ext.decoders.precision import close_enough
from cfa_ext.stamps import weights_stamp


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
                trial = functools.partial(decoder.launch, packed=blob, fast=True)
                passed = not short or close_enough(decoder, trial, probe(), framing)
                self.packed[layout] = blob if passed else None
            if (packed := self.packed.get(layout)) is not None:
                return decoder.launch(mosaic, framing, packed, short)
        return None
