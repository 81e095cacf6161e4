"""A camera: a sensor and the decoder that was trained for it."""

from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from cfa_ext import store
from cfa_ext.decoders import Decoder
from cfa_ext.decoders.base import Framing
from cfa_ext.decoders.precision import probe_scenes
from cfa_ext.files import StrPath
from cfa_ext.pattern import Pattern
from cfa_ext.ranges import HIGHEST, check_range
from cfa_ext.sensor import Sensor
from cfa_ext.stamps import weights_stamp

STRIP_PIXELS = 1 << 22


class Camera(nn.Module):
    """`trained` records how the model came about: its noise range, encoding, recipe and seed."""

    def __init__(
        self, sensor: Sensor, decoder: Decoder, trained: dict[str, Any] | None = None
    ) -> None:
        super().__init__()
        if any(block % period for block, period in zip(decoder.block, sensor.period, strict=True)):
            raise ValueError(
                f"the tile {sensor.pattern} does not divide the decoder's block {decoder.block}"
            )
        if decoder.outputs != sensor.optics.outputs:
            raise ValueError(
                f"the decoder has {decoder.outputs} outputs, and the target {sensor.optics.outputs}"
            )
        self.sensor, self.decoder, self.trained = sensor, decoder, trained or {}
        self._stamp: object = None
        self._tile = sensor.pattern, 1.0

    def forward(self, scene: Tensor, noise: float = 0.0) -> Tensor:
        """The differentiable estimate of `target(scene)`; scenes are whole blocks."""
        estimate = self.decoder(self.sensor(scene if scene.dim() == 4 else scene[None], noise))
        return estimate if scene.dim() == 4 else estimate[0]

    def target(self, scene: Tensor) -> Tensor:
        return self.sensor.target(self.decoder.crop(scene))

    @property
    def pattern(self) -> Pattern:
        return self.sensor.pattern

    @property
    def noise(self) -> tuple[float, float]:
        """The range that it was trained for; the paper's 0.01 if that is not recorded."""
        low, high = self.trained.get("noise", (0.01, 0.01))
        return low, high

    def capture(
        self, scene: Tensor, noise: float = 0.0, generator: torch.Generator | None = None
    ) -> Tensor:
        """The mosaic (1,H,W) of a linear scene (C,H,W); a batch dimension is optional."""
        return capture(self.sensor, scene, noise, generator)

    @torch.no_grad()
    def reconstruct(
        self, mosaic: Tensor, pattern: str | Pattern | None = None, precision: str = "fast"
    ) -> Tensor:
        """The linear image (outputs,H,W) of a mosaic (1,H,W), on the camera's device.

        `pattern` is the tile at the mosaic's first pixel, if that is a shift of the camera's.
        `precision` is "exact" for float32 throughout; "fast" stays 70 dB or more from that.
        """
        if precision not in ("fast", "exact"):
            raise ValueError(f"precision must be 'fast' or 'exact', not {precision!r}")
        frames = _as_batch(mosaic[None] if mosaic.ndim == 2 else mosaic, "mosaic", 1, self.sensor)
        tile, scale = self._tile_and_scale()
        if any(side < period for side, period in zip(frames.shape[2:], tile.period, strict=True)):
            raise ValueError(
                f"the mosaic, {frames.shape[2]}x{frames.shape[3]}, is smaller than one tile "
                f"of {tile.period[0]}x{tile.period[1]}"
            )
        shift = (0, 0) if pattern is None else tile.shift_to(Pattern.parse(pattern, tile.letters))
        framing = Framing(tile.period, shift, scale)
        if frames.is_cpu:
            _check_range(frames, "mosaic", 1 / scale)
        with torch.autocast(frames.device.type, enabled=False):
            out = self.decoder.reconstruct(frames, framing, precision == "fast", self._probe)
        if frames.is_cuda:  # afterwards, so that the card does not idle while the host waits
            _check_range(frames, "mosaic", 1 / scale)
        return out if mosaic.dim() == 4 else out[0]

    def save(self, path: StrPath, half: bool = False) -> None:
        """Write one file that `cfa_ext.load` opens anywhere, with the hard tile.

        `half` rounds the weights to 16 bits, which halves the file.
        """
        header = {
            "pattern": str(self.pattern),
            **asdict(self.sensor.optics.for_tile(self.pattern)),
            "decoder": self.decoder.kind,
            "options": self.decoder.options,
            "trained": self.trained,
        }
        weights = {name: w.half() if half else w for name, w in self.decoder.state_dict().items()}
        store.write(path, "model", header, weights)

    def _tile_and_scale(self) -> tuple[Pattern, float]:
        # Kept, because reading the tile back from a GPU would stall every frame.
        if (stamp := weights_stamp(self.sensor)) != self._stamp:
            self._stamp, self._tile = stamp, (self.pattern, full_scale(self.sensor))
        return self._tile

    def _probe(self) -> Tensor:
        generator = torch.Generator(self.sensor.logits.device).manual_seed(0)
        scenes = probe_scenes(self.sensor.optics.channels)
        return self.capture(scenes, self.noise[1], generator)


def full_scale(sensor: Sensor) -> float:
    """What the tile's brightest filter reads of a white scene: a user's mosaic holds 1 there."""
    return min(1.0, sensor.responses().sum(0).max().item())


@torch.no_grad()
def capture(
    sensor: Sensor, scene: Tensor, noise: float, generator: torch.Generator | None = None
) -> Tensor:
    """A mosaic as users see it: through the hard tile, and divided by `full_scale`."""
    scenes = _as_batch(scene, "scene", sensor.optics.channels, sensor)
    _check_range(scenes, "scene")
    batch, _, height, width = scenes.shape
    mosaic = scenes.new_empty(batch, 1, height, width)
    # By strips, as the light behind every filter would take several times the scene's memory.
    period = sensor.period[0]
    rows = period * max(1, STRIP_PIXELS // max(1, period * batch * width))
    training = sensor.training
    try:
        with torch.autocast(scenes.device.type, enabled=False):
            for strip, out in zip(scenes.split(rows, 2), mosaic.split(rows, 2), strict=True):
                torch.div(sensor.eval()(strip, noise, generator), full_scale(sensor), out=out)
    finally:
        sensor.train(training)
    return mosaic if scene.dim() == 4 else mosaic[0]


def _as_batch(image: Tensor, what: str, channels: int, sensor: Sensor) -> Tensor:
    if not isinstance(image, Tensor):
        raise TypeError(f"a {what} is a torch tensor, not {type(image).__name__}")
    if image.dim() not in (3, 4) or image.shape[-3] != channels:
        raise ValueError(
            f"a {what} has shape ({channels}, H, W) or (N, {channels}, H, W), "
            f"not {tuple(image.shape)}"
        )
    if not image.is_floating_point():
        raise ValueError(f"a {what} holds floats from 0 to 1, not {image.dtype}")
    image = image.to(sensor.logits.device, torch.float32)
    return image if image.dim() == 4 else image[None]


def _check_range(image: Tensor, what: str, highest: float = 1.0) -> None:
    if not image.numel() or (image.is_cuda and torch.cuda.is_current_stream_capturing()):
        return
    low, high = torch.stack(torch.aminmax(image)).tolist()
    check_range(low, high, f"the {what}", highest=max(HIGHEST, highest))
