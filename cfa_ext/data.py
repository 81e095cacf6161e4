"""Holds training pictures where the patch kernel can cut from them."""

import math
import os
import warnings
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cfa_ext import images, ops
from cfa_ext.scenes import read_scenes
from cfa_ext.sensor import Sensor


def default_memory() -> float:
    """GiB for pictures: a third of the machine's or the container's, shared among local ranks."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # no container, or one without a limit
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total / 2**30 / 3 / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def _free_bytes(gpu: torch.device) -> int:
    torch.cuda.empty_cache()  # what an earlier run held counts as free
    return torch.cuda.mem_get_info(gpu)[0]


@dataclass
class ImageSet:
    """Pictures in linear light at 16 bits, in one buffer."""

    pixels: Tensor
    table: Tensor  # per picture: first element, rows, columns
    paths: list[Path]
    encodings: Counter[str]
    channels: int = 3

    @staticmethod
    def read(
        paths: Sequence[Path],
        encoding: str | None,
        least: tuple[int, int],
        memory: float = math.inf,
        channels: int = 3,
    ) -> "ImageSet":
        """Pictures smaller than `least` are named and skipped. Over `memory` GiB, they stream."""
        buffer, size, table, kept, encodings = bytearray(), 0, [], [], Counter[str]()
        for path, scene, taken in read_scenes(paths, encoding, channels):
            rows, columns = scene.shape[1:]
            if rows < least[0] or columns < least[1]:
                warnings.warn(
                    f"skipping {path}: it is smaller than a {least[0]}x{least[1]} patch",
                    stacklevel=2,
                )
                continue
            table.append((size, rows, columns))
            kept.append(path)
            encodings[taken] += 1
            size += scene.numel()
            if 2 * size <= memory * 2**30:
                buffer += np.dstack(tuple(images.sixteen_bits(scene.numpy()))).data.cast("B")
            else:  # the rest are still read, so that a bad one is named before training starts
                buffer.clear()
        if not table:
            raise ValueError(f"no picture is as large as a {least[0]}x{least[1]} patch")
        described = torch.tensor(table), kept, encodings, channels
        if buffer:
            return ImageSet(torch.frombuffer(buffer, dtype=torch.uint16), *described)
        # Three shards are in memory at a time.
        count = min(len(kept), math.ceil(3 * 2 * size / (memory * 2**30)))
        first = ImageSet.read(kept[::count], encoding, least, channels=channels)
        return Stream(first.pixels, *described, encoding=encoding, count=count, first=first)

    def describe(self) -> str:
        return images.describe_encodings(self.encodings)

    def to(self, device: torch.device) -> "ImageSet":
        """On the device if the pictures take under half of its free memory, else as they are."""
        if device.type == "cuda" and self.pixels.nbytes > _free_bytes(device) / 2:
            warnings.warn(
                "the pictures do not fit the GPU, so the CPU cuts the patches", stacklevel=2
            )
            return self
        return replace(self, pixels=self.pixels.to(device), table=self.table.to(device))

    def fingerprint(self) -> str:
        sample = self.pixels[:: 1 + len(self.pixels) // 100_000].numpy().sum()
        return f"{len(self.table)} pictures, {len(self.pixels)} values, checksum {sample}"

    def spread(self, pixels: int, least_side: int) -> list[Path]:
        """Evenly spaced pictures that are large enough, of about `pixels` in all."""
        sizes = self.table[:, 1:]
        large = sizes.amin(1) >= least_side
        stride = 1 + int(sizes[large].prod(1).sum()) // pixels
        return [self.paths[i] for i in large.nonzero()[::stride, 0]]

    def cut(
        self,
        sensor: Sensor,
        step: Tensor | int,
        seed: int,
        shape: tuple[int, int, int],
        noise: tuple[float, float] = (0.0, 0.0),
        jitter: float = 0.0,
    ) -> tuple[Tensor, Tensor]:
        """`ops.cut_patches`, with the results on the sensor's device."""
        here, filters = self.pixels.device, sensor.filters
        if filters.shape[1] != self.channels:
            raise ValueError(
                f"the pictures have {self.channels} channels, and the filters {filters.shape[1]}"
            )
        scene, light = ops.cut_patches(
            self.pixels,
            self.table,
            filters.to(here),
            torch.as_tensor(step, device=here),
            seed,
            shape,
            noise,
            jitter,
            sensor.optics.shot,
        )
        return scene.to(filters.device), light.to(filters.device)


@dataclass(kw_only=True)
class Stream(ImageSet):
    """More pictures than memory holds. Shards of every `count`th one take turns by the step number,
    so a resumed run sees the same patches. The first stays, for set-up and validation.
    """

    encoding: str | None
    count: int
    first: ImageSet
    shards: dict[int, Future[ImageSet]] = field(default_factory=dict)

    def describe(self) -> str:
        return f"{super().describe()}, streamed in {self.count} shards"

    def to(self, device: torch.device) -> ImageSet:
        return self

    def fingerprint(self) -> str:
        return f"{super().fingerprint()}, {self.count} shards by --memory"

    def cut(
        self,
        sensor: Sensor,
        step: Tensor | int,
        seed: int,
        shape: tuple[int, int, int],
        noise: tuple[float, float] = (0.0, 0.0),
        jitter: float = 0.0,
    ) -> tuple[Tensor, Tensor]:
        # A turn takes about as many pixels as a shard has.
        turn = math.ceil(len(self.pixels) / self.channels / math.prod(shape))
        shard = self.first if step < 0 else self._shard(int(step) // turn % self.count)
        return shard.cut(sensor, step, seed, shape, noise, jitter)

    def _shard(self, index: int) -> ImageSet:
        """Also starts to read the next one."""
        wanted = [i for i in (index, (index + 1) % self.count) if i]
        self.shards = {i: shard for i, shard in self.shards.items() if i in wanted}
        for i in wanted:
            if i not in self.shards:
                reader, paths = ThreadPoolExecutor(1), self.paths[i :: self.count]
                self.shards[i] = reader.submit(
                    ImageSet.read, paths, self.encoding, (1, 1), channels=self.channels
                )
                reader.shutdown(wait=False)
        return self.shards[index].result() if index else self.first
