"""Reads scenes ahead of their consumer."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from torch import Tensor

from cfa_ext import images
from cfa_ext.overlap import ahead
from cfa_ext.ranges import check_range

MOST_NAMED = 10


def read_scenes(
    paths: Sequence[Path],
    encoding: str | None,
    channels: int = 3,
    errors: list[Exception] | None = None,
) -> Iterator[tuple[Path, Tensor, str]]:
    """Each path with its scene and the encoding taken.

    What is wrong with single files goes into `errors`. Without that, it is raised all together.
    """

    def read(path: Path) -> tuple[Path, Tensor, str]:
        scene, taken = images.read_scene(path, encoding, channels)
        # Tighter than for a capture, as training and scores take 1 for white.
        check_range(float(scene.numpy().min()), float(scene.numpy().max()), str(path), -0.5, 1.5)
        return path, scene, taken

    found: list[Exception] = [] if errors is None else errors
    read_any = False
    for future in ahead(read, paths):
        try:
            result, read_any = future.result(), True
        except (ValueError, OSError) as error:
            found.append(error)
            if errors is None and len(found) == MOST_NAMED:
                break
        else:
            if errors is not None or not found:
                yield result
    if found and (errors is None or not read_any):
        raise found[0] if len(found) == 1 else ValueError("; ".join(map(str, found[:MOST_NAMED])))
