"""Turns many image files into others, while reading, copying, computing and writing overlap."""

import functools
import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from cfa_ext import images
from cfa_ext.files import ADVICE, prepare_folder
from cfa_ext.overlap import ahead
from cfa_ext.sources import SUFFIXES, find_images

T = TypeVar("T")


def gather(
    sources: Sequence[Path], cubes: bool = False, suffixes: Sequence[str] = SUFFIXES
) -> list[Path]:
    """Each input once. A missing one stays, to be reported with the other bad files."""
    found = [
        path
        for source in sources
        for path in (
            find_images(source, cubes, suffixes, keep_missing=True) if source.exists() else [source]
        )
    ]
    return list({path.resolve(): path for path in found}.values())


def digest(source: Path) -> str:
    """Tells inputs apart without putting the user's paths into their pictures."""
    return hashlib.sha256(bytes(source.resolve())).hexdigest()[:8]


def plan(
    inputs: Sequence[Path], out: Path, channels: int, encoding: str, overwrite: bool
) -> dict[Path, Path]:
    """Each input's output: `out` itself if it names a picture, else a file in that folder."""
    several = len(inputs) > 1 and out.suffix.lower() not in SUFFIXES
    if in_folder := out.is_dir() or not out.suffix or several:
        suffix = ".png" if channels in (1, 3) else ".tif"
        outputs = {
            path: out / f"{path.resolve().name if path.is_dir() else path.stem}{suffix}"
            for path in inputs
        }
    elif len(inputs) == 1:
        outputs = {inputs[0]: out}
    else:
        raise ValueError(f"there are {len(inputs)} inputs, so --out must be a folder, not {out}")
    images.check_suffix(outputs[inputs[0]], encoding, channels)
    taken: dict[str, Path] = {}
    originals = {path.resolve() for path in inputs}
    for source, target in outputs.items():
        other = taken.setdefault(target.name.casefold(), source)
        if other != source:
            raise ValueError(f"{other} and {source} would both be written to {target}")
        if target.is_dir():
            raise IsADirectoryError(f"cannot write {target}: it is a folder")
        if target.resolve() in originals and not overwrite:
            raise FileExistsError(f"{target} is an input: {ADVICE}")
        if target.is_file() and not overwrite:
            if (origin := images.signature(target)) is None:
                raise FileExistsError(f"{target} exists and is not ours: {ADVICE}")
            if in_folder and origin.source not in (None, digest(source)):
                raise FileExistsError(
                    f"{target} was made from another file than {source}: {ADVICE}"
                )
    prepare_folder(next(iter(outputs.values())).parent)
    return outputs


def convert(
    outputs: dict[Path, Path],
    read: Callable[[Path], tuple[Tensor, T]],
    compute: Callable[[Tensor, T], Tensor],
    encoding: str | None,
    origin: images.Origin,
    device: torch.device,
) -> list[Exception]:
    """Returns what went wrong with single files; one failure does not stop the rest."""
    gpu = device.type == "cuda"
    workers = max(2, min(8, torch.get_num_threads() // (2 if gpu else 4)))  # a GPU outruns codecs
    stream_of = functools.cache(lambda _thread: torch.cuda.Stream(device) if gpu else None)
    errors: list[Exception] = []

    def own_stream() -> AbstractContextManager[object]:
        """Copies made under this wait for themselves alone, not for the frame being computed."""
        return torch.cuda.stream(stream_of(threading.get_ident())) if gpu else nullcontext()

    @contextmanager
    def noting(source: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            errors.append(error)
        except (ValueError, MemoryError, torch.OutOfMemoryError) as error:
            errors.append(error if str(source) in str(error) else ValueError(f"{source}: {error}"))

    def load(source: Path) -> tuple[Tensor, T]:
        image, extra = read(source)
        with own_stream():
            return image.to(device), extra

    def computed() -> Iterator[tuple[Path, Tensor]]:
        for source, loading in zip(outputs, ahead(load, outputs, workers), strict=True):
            result = None
            with noting(source):
                result = compute(*loading.result())
            if gpu:  # before another stream reads the result or reuses the input's memory
                torch.cuda.current_stream(device).synchronize()
            if result is not None:
                yield source, result

    def store(item: tuple[Path, Tensor]) -> None:
        source, result = item
        with noting(source), own_stream():
            note = origin._replace(source=digest(source)).note()
            images.write(outputs[source], result.cpu(), encoding, note)

    for stored in ahead(store, computed(), workers):
        stored.result()
    return errors
