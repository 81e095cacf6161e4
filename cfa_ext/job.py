"""What a recipe works on: a camera, and the patches that it sees."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cfa_ext.camera import Camera
from cfa_ext.data import ImageSet
from cfa_ext.decoders import Decoder
from cfa_ext.ranks import Ranks
from cfa_ext.settings import Settings


@dataclass
class Job:
    """The recipe replaces `camera.decoder` with the one that it trains."""

    settings: Settings
    camera: Camera
    pictures: ImageSet
    ranks: Ranks = field(default_factory=Ranks)
    check_stop: Callable[[], None] = lambda: None  # raises if the run is to end

    @property
    def device(self) -> torch.device:
        return self.camera.sensor.logits.device

    @property
    def capturable(self) -> bool:
        """Whether a step can do without the host."""
        return self.pictures.pixels.device == self.device and self.ranks.count == 1

    def batch_size(self, default: int) -> int:
        """Over all ranks, which get equal parts."""
        return math.ceil((self.settings.batch or default) / self.ranks.count) * self.ranks.count

    def own_part(self, batch: Tensor) -> Tensor:
        return batch if self.ranks.count == 1 else batch[self.ranks.rank :: self.ranks.count]

    def cut(self, step: Tensor | int, count: int, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """Patches and their noisy light. Negative steps are set-up."""
        settings, shape = self.settings, (count, *size)
        sensor, jitter = self.camera.sensor, float(settings.augment)
        return self.pictures.cut(sensor, step, settings.seed, shape, settings.noise, jitter)

    def errors(self, step: Tensor, alpha: Tensor, default_size: int, **options: Any) -> Tensor:
        """Sensor, then decoder with `options`, less the target, on this rank's part of a batch."""
        camera, decoder = self.camera, self.camera.decoder
        batch = self.cut(step, self.batch_size(default_size), decoder.patch(decoder.block))
        scene, light = map(self.own_part, batch)
        camera.sensor.alpha = alpha
        return decoder(camera.sensor.select(light), **options) - camera.target(scene)

    def examples(self, decoder: Decoder, batches: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Windows of mosaic through the hard tile, and the targets of their central blocks."""
        sensor = self.camera.sensor
        for index in range(batches):
            self.check_stop()  # for a large block, this set-up is slow
            scene, light = self.cut(-1 - index, 2048, Decoder.patch(decoder.block))
            yield sensor.select(light, hard=True), sensor.target(decoder.crop(scene))
