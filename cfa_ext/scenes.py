"""Reads scenes ahead of their consumer."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from torch import Tensor

from cfa_ext import images

T = TypeVar("T")
R = TypeVar("R")


def ahead(work: Callable[[T], R], items: Iterable[T], depth: int = 2) -> Iterator[Future[R]]:
    """Futures of work(item), in order, with `depth` more of them under way."""
    with ThreadPoolExecutor(depth) as pool:
        queue: deque[Future[R]] = deque()
        for item in items:
            queue.append(pool.submit(work, item))
            if len(queue) > depth:
                yield queue.popleft()
        yield from queue


def read_scenes(
    paths: Sequence[Path], encoding: str | None, channels: int = 3
) -> Iterator[tuple[Path, Tensor, str]]:
    """Each path with its scene and the encoding taken."""

    def read(path: Path) -> tuple[Path, Tensor, str]:
        scene, taken = images.read_scene(path, encoding, channels)
        low, high = scene.numpy().min(), scene.numpy().max()
        if not -0.5 <= low <= high <= 1.5:
            raise ValueError(f"{path} holds values from {low:g} to {high:g}; scale them to 0..1")
        return path, scene, taken

    return (future.result() for future in ahead(read, paths))
