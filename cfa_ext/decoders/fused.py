"""Runs the paper's decoder on the fused kernel, packing its weights once per device."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from cfa_ext import kernels, ops, reference
from cfa_ext.decoders.base import Framing, weights_stamp
from cfa_ext.decoders.packing import pack
from cfa_ext.decoders.precision import close_enough


class FusedKernel:
    def __init__(self, offset: float, normalise: bool) -> None:
        self.offset, self.normalise = offset, normalise
        self.candidate = 0  # which compiled shape runs on a GPU
        self.stamp: object = None
        self.packed: dict[str, Tensor | None] = {}  # by layout; None if it failed the probe

    def run(
        self,
        decoder: nn.Module,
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
                weights = {name: w.cpu() for name, w in decoder.state_dict().items()}
                blob = pack(layout, weights, self.offset).to(mosaic.device)
                passed = not short or self._passes(
                    blob, weights, probe(), replace(framing, shift=(0, 0))
                )
                self.packed[layout] = blob if passed else None
            if (packed := self.packed.get(layout)) is not None:
                return self._launch(mosaic, packed, framing, short)
        return None

    def _launch(self, mosaic: Tensor, packed: Tensor, f: Framing, fast: bool) -> Tensor:
        return ops.reconstruct(
            mosaic,
            packed,
            f.period,
            f.shift,
            f.scale,
            self.offset,
            self.normalise,
            fast,
            self.candidate,
        )

    def _passes(
        self, packed: Tensor, weights: dict[str, Tensor], probe: Tensor, f: Framing
    ) -> bool:
        doubles = {name: w.double() for name, w in weights.items()}
        exact = reference.reconstruct(
            probe.to("cpu", torch.float64),
            doubles,
            f.period,
            f.shift,
            f.scale,
            self.offset,
            self.normalise,
        )
        return close_enough(self._launch(probe, packed, f, True), exact)
