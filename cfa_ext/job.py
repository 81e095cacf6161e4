"""What a recipe works on: a camera, and the patches that it sees."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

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

    def cut(
        self, step: Tensor | int, count: int, size: tuple[int, int] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Patches, by default of 3x3 blocks, and their noisy light. Negative steps are set-up."""
        shape = count, *(size or Decoder.patch(self.camera.decoder.block))
        settings = self.settings
        sensor, jitter = self.camera.sensor, float(settings.augment)
        return self.pictures.cut(sensor, step, settings.seed, shape, settings.noise, jitter)

    def errors(self, step: Tensor, alpha: Tensor, default_size: int) -> Tensor:
        """Sensor, then decoder, less the target, on this rank's part of the step's batch."""
        scene, light = map(self.own_part, self.cut(step, self.batch_size(default_size)))
        camera = self.camera
        camera.sensor.alpha = alpha
        return camera.decoder(camera.sensor.select(light)) - camera.target(scene)

    def examples(self, batches: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Windows of mosaic through the hard tile, and the targets of their central blocks."""
        for index in range(batches):
            self.check_stop()  # for a large block, this set-up takes minutes
            scene, light = self.cut(-1 - index, 2048)
            yield self.camera.sensor.select(light, hard=True), self.camera.target(scene)
