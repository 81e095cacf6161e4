"""`cfa capture` and `cfa reconstruct`: files through a sensor, and back through a decoder."""

import functools
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from cfa_ext import camera, convert, images, loading, terminal
from cfa_ext.data import describe_encodings
from cfa_ext.pattern import Pattern
from cfa_ext.sensor import Sensor
from cfa_ext.settings import check_noise


def capture(
    sources: Sequence[Path],
    out: Path,
    overwrite: bool,
    device: torch.device,
    pattern: str,
    noise: float,
    seed: int,
    encoding: str | None,
) -> list[Exception]:
    """Returns what went wrong with single files."""
    check_noise(noise, noise)
    sensor, generator = Sensor(pattern).to(device), torch.Generator(device).manual_seed(seed)
    outputs, encodings = convert.plan(sources, out, "linear", overwrite), Counter[str]()

    def measure(scene: Tensor, taken: str) -> Tensor:
        encodings[taken] += 1
        return camera.capture(sensor, scene, noise, generator)

    read = functools.partial(images.read_scene, encoding=encoding)
    write = functools.partial(images.write_image, pattern=pattern)
    errors = convert.convert(outputs, read, measure, write, device)
    terminal.say(
        f"Captured {len(outputs) - len(errors)} of {len(outputs)} through {sensor.pattern} "
        f"to {out}; {describe_encodings(encodings) or 'none read'}"
    )
    return errors


def reconstruct(
    sources: Sequence[Path],
    out: Path,
    overwrite: bool,
    device: torch.device,
    model: str | None,
    pattern: str | None,
    precision: str,
    encoding: str,
) -> list[Exception]:
    """A mosaic's tile is `pattern`, or else the one that its file records, or else the model's."""
    given = None if pattern is None else Pattern.parse(pattern)
    used: dict[str, None] = {}

    @functools.cache
    def load(name: str) -> camera.Camera:
        return loading.load(name, device, given if loading.lacks_tile(name) else None)

    def choose(tile: Pattern | None) -> str:
        if model:
            return model
        if not tile:
            raise ValueError("it does not record its tile: give --pattern or --model")
        return loading.shipped_for(tile)

    if model or given:  # what would fail for every file fails once, now
        own = load(choose(given)).pattern
        own.shift_to(given or own)
    outputs = convert.plan(sources, out, encoding, overwrite)

    def decode(mosaic: Tensor, recorded: Pattern | None) -> Tensor:
        if given and recorded and not recorded.is_shift_of(given):
            raise ValueError(f"it was captured through {recorded}, not {given}")
        name = choose(given or recorded)
        tile = (recorded or given) if loading.lacks_tile(name) else (given or recorded)
        if tile and recorded and tile.shift_to(recorded) != (0, 0):
            warnings.warn(
                f"taking a mosaic as {tile}, though its file says {recorded}", stacklevel=1
            )
        frame = load(name).reconstruct(mosaic, tile, precision)
        used[f"{tile or load(name).pattern} by {name}"] = None
        return frame

    write = functools.partial(images.write, encoding=encoding)
    errors = convert.convert(outputs, images.read_mosaic, decode, write, device)
    terminal.say(
        f"Reconstructed {len(outputs) - len(errors)} of {len(outputs)} to {out}"
        + (f": {', '.join(used)}; read as linear, written as {encoding}" if used else "")
    )
    return errors
