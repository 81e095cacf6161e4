"""Reads scenes ahead of their consumer."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from torch import Tensor

from cfa_ext import images
from cfa_ext.overlap import ahead
from cfa_ext.ranges import check_range


def read_scenes(
    paths: Sequence[Path], encoding: str | None, channels: int = 3
) -> Iterator[tuple[Path, Tensor, str]]:
    """Each path with its scene and the encoding taken."""

    def read(path: Path) -> tuple[Path, Tensor, str]:
        scene, taken = images.read_scene(path, encoding, channels)
        # Tighter than for a capture, as training and scores take 1 for white.
        check_range(float(scene.numpy().min()), float(scene.numpy().max()), str(path), -0.5, 1.5)
        return path, scene, taken

    return (future.result() for future in ahead(read, paths))
