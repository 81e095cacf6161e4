"""Finding a user's pictures, and holding them where the patch kernel can cut from them."""

import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from cfa_ext import images, ops
from cfa_ext.files import StrPath
from cfa_ext.image_files import SUFFIXES

T = TypeVar("T")
R = TypeVar("R")


def find_images(source: StrPath) -> list[Path]:
    """The pictures of a folder and its subfolders, of a text list, or the one named."""
    path = Path(source)
    if path.is_dir():
        found = sorted(_walk(path, set()))
    elif not path.exists():
        raise FileNotFoundError(f"there is no file or folder {path}")
    else:
        found = [path] if path.suffix.lower() in SUFFIXES else _read_list(path)
    if not found:
        raise ValueError(f"{path} holds no pictures ({', '.join(SUFFIXES)})")
    return found


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Follows links to folders, once each, and passes over hidden names."""
    seen.add(folder.resolve())
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith("."):
            continue
        if entry.is_dir() and entry.resolve() not in seen:
            yield from _walk(entry, seen)
        elif entry.suffix.lower() in SUFFIXES and entry.is_file():
            yield entry


def _read_list(path: Path) -> list[Path]:
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise ValueError(
            f"{path} is neither a picture ({', '.join(SUFFIXES)}) nor a list in UTF-8"
        ) from None
    found = []
    for number, line in enumerate(lines, 1):
        name = line.strip().strip('"')
        if name and not name.startswith("#"):
            # A name is relative to the list, or else to where the command runs.
            file = next((f for f in (path.parent / name, Path(name)) if f.is_file()), None)
            if file is None:
                raise FileNotFoundError(f"{path}, line {number}: there is no file {name!r}")
            found.append(file)
    return found


def ahead(work: Callable[[T], R], items: Iterable[T], depth: int = 2) -> Iterator[Future[R]]:
    """Futures of work(item), in order, with `depth` more of them under way."""
    with ThreadPoolExecutor(depth) as pool:
        queue: deque[Future[R]] = deque()
        for item in items:
            queue.append(pool.submit(work, item))
            if len(queue) > depth:
                yield queue.popleft()
        yield from queue


def read_scenes(paths: Sequence[Path], encoding: str | None) -> Iterator[tuple[Path, Tensor, str]]:
    """Each path with its scene and the encoding taken, read ahead of the consumer."""

    def read(path: Path) -> tuple[Path, Tensor, str]:
        scene, taken = images.read_scene(path, encoding)
        low, high = scene.numpy().min(), scene.numpy().max()
        if not -0.5 <= low <= high <= 1.5:
            raise ValueError(f"{path} holds values from {low:g} to {high:g}; scale them to 0..1")
        return path, scene, taken

    return (future.result() for future in ahead(read, paths))


def describe_encodings(counts: Counter[str]) -> str:
    names = {"srgb": "sRGB", "linear": "linear"}
    return " and ".join(f"{count} read as {names[name]}" for name, count in sorted(counts.items()))


@dataclass
class ImageSet:
    """Pictures in linear light at 16 bits, in one buffer."""

    pixels: Tensor
    table: Tensor  # per picture: first element, rows, columns
    paths: list[Path]
    encodings: Counter[str]

    @classmethod
    def read(
        cls, paths: Sequence[Path], encoding: str | None, least: tuple[int, int]
    ) -> "ImageSet":
        """Pictures smaller than `least`, a patch, are named and skipped."""
        buffer, table, kept, encodings = bytearray(), [], [], Counter[str]()
        for path, scene, taken in read_scenes(paths, encoding):
            rows, columns = scene.shape[1:]
            if rows < least[0] or columns < least[1]:
                warnings.warn(
                    f"skipping {path}: it is smaller than a {least[0]}x{least[1]} patch",
                    stacklevel=2,
                )
                continue
            table.append((len(buffer) // 2, rows, columns))
            buffer += images.sixteen_bits(scene.numpy()).transpose(1, 2, 0).tobytes()
            kept.append(path)
            encodings[taken] += 1
        if not table:
            raise ValueError(f"no picture is as large as a {least[0]}x{least[1]} patch")
        return cls(
            torch.frombuffer(buffer, dtype=torch.uint16), torch.tensor(table), kept, encodings
        )

    def to(self, device: torch.device) -> "ImageSet":
        """On the device if the pictures take under half of its free memory, else as they are."""
        if device.type == "cuda" and self.pixels.nbytes > torch.cuda.mem_get_info(device)[0] / 2:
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
        filters: Tensor,
        step: Tensor | int,
        seed: int,
        shape: tuple[int, int, int],
        noise: tuple[float, float] = (0.0, 0.0),
        jitter: float = 0.0,
    ) -> tuple[Tensor, Tensor]:
        """`ops.cut_patches`, with the results on the filters' device."""
        here = self.pixels.device
        scene, light = ops.cut_patches(
            self.pixels,
            self.table,
            filters.to(here),
            torch.as_tensor(step, device=here),
            seed,
            shape,
            noise,
            jitter,
        )
        return scene.to(filters.device), light.to(filters.device)
