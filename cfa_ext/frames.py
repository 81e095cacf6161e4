"""`cfa capture` and `cfa reconstruct`: files through a sensor, and back through a decoder."""

import functools
import hashlib
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from cfa_ext import camera, convert, images, loading, terminal
from cfa_ext.images import Origin
from cfa_ext.pattern import Pattern
from cfa_ext.raw import RAW_SUFFIXES, Raw, read_raw
from cfa_ext.sensor import Sensor
from cfa_ext.settings import check_noise
from cfa_ext.sources import LOSSY, SUFFIXES


def capture(
    sources: Sequence[Path],
    out: Path,
    overwrite: bool,
    device: torch.device,
    sensor: Sensor,
    noise: float,
    seed: int,
    encoding: str | None,
) -> list[Exception]:
    """Returns what went wrong with single files."""
    check_noise(noise, noise)
    sensor, generator = sensor.to(device), torch.Generator(device).manual_seed(seed)
    channels = sensor.optics.channels
    inputs = convert.gather(sources, cubes=channels > 3)
    outputs, encodings = convert.plan(inputs, out, 1, "linear", overwrite), Counter[str]()

    def measure(scene: Tensor, taken: str) -> Tensor:
        encodings[taken] += 1
        return camera.capture(sensor, scene, noise, generator)

    read = functools.partial(images.read_scene, encoding=encoding, channels=channels)
    origin = Origin(sensor.pattern, _digest(sensor))
    errors = convert.convert(outputs, read, measure, None, origin, device)
    terminal.show_optics(sensor.optics)
    terminal.say(
        f"Captured {len(outputs) - len(errors)} of {len(outputs)} through {sensor.pattern} at "
        f"noise {noise:g} to {out}; {images.describe_encodings(encodings) or 'none read'}"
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
    encoding: str | None,
) -> list[Exception]:
    """A mosaic's tile is `pattern`, or else the one that its file records, or else the model's."""
    used: dict[str, None] = {}

    @functools.cache
    def load(name: str) -> camera.Camera:
        return loading.load(name, device, pattern if loading.lacks_tile(name) else None)

    def choose(tile: Pattern | None) -> str:
        if model:
            return model
        if not tile:
            raise ValueError("it does not record its tile: give --pattern or --model")
        return loading.shipped_for(tile)

    letters = load(model).sensor.letters if model else ""
    given = None if pattern is None else Pattern.parse(pattern, letters)
    if given:  # what would fail for every file fails once, now
        load(choose(given)).pattern.shift_to(given)
    channels = load(model).decoder.outputs if model else 3
    encoding = encoding or images.default_encoding(out, channels)
    outputs = convert.plan(_mosaics(sources), out, channels, encoding, overwrite)

    def decode(mosaic: Tensor, extra: tuple[Origin, Raw | None]) -> Tensor:
        (recorded, filters, _), raw = extra
        if given and recorded and not recorded.is_shift_of(given):
            raise ValueError(f"it was captured through {recorded}, not {given}")
        name = choose(given or recorded)
        chosen = load(name)
        tile = (recorded or given) if loading.lacks_tile(name) else (given or recorded)
        chosen.pattern.shift_to(tile or chosen.pattern)
        if filters and filters != _digest(chosen.sensor):
            raise ValueError(f"it was captured through other filters or exposure than {name}'s")
        if tile and recorded and tile.shift_to(recorded) != (0, 0):
            warnings.warn(
                f"taking a mosaic as {tile}, though its file says {recorded}", stacklevel=1
            )
        frame = chosen.reconstruct(mosaic, tile, precision)
        used[f"{tile or chosen.pattern} by {name}"] = None
        return raw.develop(frame) if raw else frame

    errors = convert.convert(outputs, _read_mosaic, decode, encoding, Origin(), device)
    terminal.say(
        f"Reconstructed {len(outputs) - len(errors)} of {len(outputs)} to {out}"
        + (f": {', '.join(used)}; read as linear, written as {encoding}" if used else "")
    )
    return errors


def _mosaics(sources: Sequence[Path]) -> list[Path]:
    """Passes over the JPEG that a camera writes beside a RAW file, and our own result there."""
    found = convert.gather(sources, suffixes=(*SUFFIXES, *RAW_SUFFIXES))
    raws = {path.with_suffix("") for path in found if path.suffix.lower() in RAW_SUFFIXES}

    def is_companion(path: Path) -> bool:
        beside = path.suffix.lower() in SUFFIXES and path.with_suffix("") in raws and path.is_file()
        return beside and (path.suffix.lower() in LOSSY or images.signature(path) is not None)

    return [path for path in found if not is_companion(path)]


def _read_mosaic(path: Path) -> tuple[Tensor, tuple[Origin, Raw | None]]:
    if path.suffix.lower() in RAW_SUFFIXES:
        raw = read_raw(path)
        return raw.balanced(), (Origin(raw.pattern), raw)
    mosaic, origin = images.read_mosaic(path)
    return mosaic, (origin, None)


def _digest(sensor: Sensor) -> str:
    """Of how a user's mosaic depends on the scene, which the tile's letters alone do not say."""
    levels = (1e4 * sensor.filters / camera.full_scale(sensor)).round().long().tolist()
    described = sorted(zip(sensor.letters, levels, strict=True))
    return hashlib.sha256(repr(described).encode()).hexdigest()[:8]
