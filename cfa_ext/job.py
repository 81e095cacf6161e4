"""What a recipe works on: a camera, and the patches that it sees."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from cfa_ext.camera import Camera
from cfa_ext.data import ImageSet
from cfa_ext.settings import Settings


@dataclass
class Job:
    """The recipe replaces `camera.decoder` with the one that it trains."""

    settings: Settings
    camera: Camera
    pictures: ImageSet

    @property
    def device(self) -> torch.device:
        return self.camera.sensor.logits.device

    @property
    def resident(self) -> bool:
        return self.pictures.pixels.device == self.device

    def cut(self, step: Tensor | int, count: int, blocks: int = 3) -> tuple[Tensor, Tensor]:
        """Patches of blocks x blocks, and their noisy light. Negative steps are for set-up."""
        settings, (height, width) = self.settings, self.camera.decoder.block
        shape = count, blocks * height, blocks * width
        filters, jitter = self.camera.sensor.filters, float(settings.augment)
        return self.pictures.cut(filters, step, settings.seed, shape, settings.noise, jitter)

    def errors(
        self,
        decode: Callable[[Tensor], Tensor],
        step: Tensor,
        alpha: Tensor,
        count: int,
        blocks: int = 3,
    ) -> Tensor:
        """Sensor, then decoder, less the scene."""
        scene, light = self.cut(step, count, blocks)
        self.camera.sensor.alpha = alpha
        return decode(self.camera.sensor.select(light)) - self.camera.decoder.crop(scene)

    def examples(self, batches: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Windows of mosaic through the hard tile, and their central blocks of scene."""
        for index in range(batches):
            scene, light = self.cut(-1 - index, 2048)
            yield self.camera.sensor.select(light, hard=True), self.camera.decoder.crop(scene)
