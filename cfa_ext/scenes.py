"""Reads scenes ahead of their consumer."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from torch import Tensor

from cfa_ext import images
from cfa_ext.overlap import ahead
from cfa_ext.ranges import check_range

MOST_NAMED = 10

Scene = tuple[Path, Tensor, str]  # with the encoding taken


def read_scenes(paths: Sequence[Path], encoding: str | None, channels: int = 3) -> Iterator[Scene]:
    """Stops at a bad file, with an error that also names those after it."""
    outcomes = _outcomes(paths, encoding, channels)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            later = (other for other in outcomes if isinstance(other, Exception))
            raise _together([outcome, *islice(later, MOST_NAMED - 1)])
        yield outcome


def readable_scenes(
    paths: Sequence[Path], encoding: str | None, channels: int, errors: list[Exception]
) -> Iterator[Scene]:
    """Passes over bad files and puts their faults into `errors`, unless every file is bad."""
    for outcome in _outcomes(paths, encoding, channels):
        if isinstance(outcome, Exception):
            errors.append(outcome)
        else:
            yield outcome
    if errors and len(errors) == len(paths):
        raise _together(errors[:MOST_NAMED])


def _outcomes(
    paths: Iterable[Path], encoding: str | None, channels: int
) -> Iterator[Scene | Exception]:
    def read(path: Path) -> Scene | Exception:
        try:
            scene, taken = images.read_scene(path, encoding, channels)
            low, high = float(scene.numpy().min()), float(scene.numpy().max())
            # Tighter than for a capture, as training and scores take 1 for white.
            check_range(low, high, str(path), -0.5, 1.5)
        except (ValueError, OSError) as error:
            return error
        return path, scene, taken

    return (future.result() for future in ahead(read, paths))


def _together(errors: list[Exception]) -> Exception:
    return errors[0] if len(errors) == 1 else ValueError("; ".join(map(str, errors)))
