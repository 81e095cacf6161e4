"""Turns many image files into others, while reading, copying, computing and writing overlap."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from torch import Tensor

from cfa_ext import images
from cfa_ext.data import ahead, find_images
from cfa_ext.files import prepare_folder


def plan(sources: Sequence[Path], out: Path, encoding: str, overwrite: bool) -> dict[Path, Path]:
    """Each input's output: `out` itself if it names a picture, else a PNG in that folder."""
    found = [
        path
        for source in sources
        for path in (find_images(source) if source.exists() else [source])
    ]
    inputs = list({path.resolve(): path for path in found}.values())
    if (
        out.is_dir()
        or not out.suffix
        or (len(inputs) > 1 and out.suffix.lower() not in images.SUFFIXES)
    ):
        outputs = {path: out / f"{path.stem}.png" for path in inputs}
    elif len(inputs) == 1:
        images.check_suffix(out, encoding)
        outputs = {inputs[0]: out}
    else:
        raise ValueError(f"there are {len(inputs)} inputs, so --out must be a folder, not {out}")
    taken: dict[str, Path] = {}
    originals = {path.resolve() for path in inputs}
    for source, target in outputs.items():
        other = taken.setdefault(target.name.casefold(), source)
        if other != source:
            raise ValueError(f"{other} and {source} would both be written to {target}")
        if target.resolve() in originals and not overwrite:
            raise FileExistsError(f"{target} is an input: give another --out, or --overwrite")
    prepare_folder(next(iter(outputs.values())).parent)
    return outputs


def convert(
    outputs: dict[Path, Path],
    read: Callable[[Path], Tensor],
    compute: Callable[[Path, Tensor], Tensor],
    write: Callable[[Path, Tensor], None],
    device: torch.device,
) -> Iterator[tuple[Path, Exception | None]]:
    """Yields each input with what went wrong, if anything; one failure does not stop the rest."""
    # A GPU outruns the codecs, so it gets more of them.
    workers = max(2, min(8, torch.get_num_threads() // (2 if device.type == "cuda" else 4)))

    stream_of = functools.cache(lambda _thread: torch.cuda.Stream(device))

    def own_stream() -> AbstractContextManager[object]:
        """Copies made under this wait for themselves alone, not for the frame being computed."""
        return (
            torch.cuda.stream(stream_of(threading.get_ident()))
            if device.type == "cuda"
            else nullcontext()
        )

    def load(source: Path) -> Tensor:
        with own_stream():
            return read(source).to(device)

    def computed() -> Iterator[tuple[Path, Tensor | Exception]]:
        for source, loading in zip(outputs, ahead(load, outputs, workers), strict=True):
            yield source, attempt(source, loading)

    def attempt(source: Path, loading: Future[Tensor]) -> Tensor | Exception:
        try:
            image = loading.result()
        except (ValueError, OSError) as error:
            return error
        try:
            return compute(source, image)
        except ValueError as error:
            return ValueError(f"{source}: {error}")
        finally:
            if device.type == "cuda":  # before another stream reads the result or reuses the input
                torch.cuda.current_stream(device).synchronize()

    def store(item: tuple[Path, Tensor | Exception]) -> tuple[Path, Exception | None]:
        source, result = item
        if isinstance(result, Exception):
            return source, result
        try:
            with own_stream():
                write(outputs[source], result.cpu())
        except (ValueError, OSError) as error:
            return source, error
        return source, None

    return (future.result() for future in ahead(store, computed(), workers))
