"""Opens a model: a shipped one, a file, a run folder, or weights in the paper's own format."""

import functools
import math
import zipfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cfa_ext import kernels, store
from cfa_ext.camera import Camera
from cfa_ext.decoders import DECODERS, Decoder
from cfa_ext.files import StrPath
from cfa_ext.optics import Optics
from cfa_ext.pattern import Pattern
from cfa_ext.sensor import Sensor

MODEL_FILE = "model.safetensors"
SHIPPED = {
    path.stem: path for path in sorted((Path(__file__).parent / "models").glob("*.safetensors"))
}
DEFAULTS = "bayer-conv", "learned-conv"  # these serve a range of noise


@torch.inference_mode(False)
def load(
    model: StrPath, device: str | torch.device = "cpu", pattern: str | Pattern | None = None
) -> Camera:
    """A camera in eval mode. An `.npz` does not record its tile, so it needs `pattern`."""
    path = find(model)
    if lacks_tile(path):
        if pattern is None:
            raise ValueError(f"{path} does not record its tile: give the pattern too")
        camera = Camera(Sensor(pattern), _authors_decoder(path))
    else:
        camera = _stored_camera(path)
        own = camera.pattern
        if pattern is not None and own.shift_to(Pattern.parse(pattern, own.letters)) != (0, 0):
            raise ValueError(
                f"{path} has the tile {camera.pattern}; give a shift of it to reconstruct()"
            )
    return camera.to(kernels.choose_device(device)).eval()


def find(model: StrPath) -> Path:
    """The file behind a shipped name, a run folder or a path."""
    path = Path(model)
    path = path / MODEL_FILE if path.is_dir() else path
    if isinstance(model, str) and model in SHIPPED:
        if path.is_file():
            raise ValueError(
                f"{model} names a shipped model and also {path}: give ./{model} or {SHIPPED[model]}"
            )
        path = SHIPPED[model]
    if not path.is_file():
        raise FileNotFoundError(f"there is no model at {path}; shipped ones: {', '.join(SHIPPED)}")
    return path


@functools.cache
def shipped_for(tile: Pattern) -> str:
    """The shipped model that serves a tile when the user names none."""
    for name in DEFAULTS:
        if tile.is_shift_of(load(SHIPPED[name]).pattern):
            return name
    raise ValueError(
        f"no shipped model has the tile {tile}: train one with "
        f"`cfa train DATA --pattern {tile.spelled()} --out RUN`, and give --model RUN"
    )


def lacks_tile(model: StrPath) -> bool:
    return Path(model).suffix.lower() == ".npz"


def _stored_camera(path: Path) -> Camera:
    header, weights = store.read(path, "model")
    try:
        sensor = Sensor(header["pattern"], optics=Optics.from_header(header))
        decoder = _build(header["decoder"], header["options"], weights)
        return Camera(sensor, decoder, dict(header["trained"]))
    except (KeyError, TypeError, ValueError, RuntimeError, AttributeError, IndexError) as error:
        raise _damaged(path, error) from None


def _authors_decoder(path: Path) -> Decoder:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > store.MAX_BYTES:
                raise ValueError(f"it unpacks to over {store.MAX_BYTES >> 30} GiB")
        with np.load(path, allow_pickle=False) as file:
            theirs = {name: torch.from_numpy(file[name]).float() for name in file}
        features, _, side, _ = theirs["conv1_0"].shape
        proposals = len(theirs["intOut_0"]) // 3

        def values(t: Tensor) -> Tensor:  # their (proposal, colour) to our (colour, proposal)
            return t.unflatten(0, (proposals, 3)).transpose(0, 1).flatten(0, 1)

        def outputs(t: Tensor) -> Tensor:  # their pixel comes last, ours first
            return values(t.unflatten(0, (-1, side * side))).transpose(0, 1).flatten(0, 1)

        window = theirs["int1_0"].reshape(-1, 3, side, 3, side).transpose(2, 3).flatten(1)
        ours = {
            "products.weight": outputs(window),
            "mix.weight": values(values(theirs["intOut_0"].flatten(1)).T).T,
            "mix.bias": values(theirs["intOut_1"].flatten()),
            "gates.weight": outputs(theirs["sOut0_0"].flatten(1)),
            "gates.bias": outputs(theirs["sOut0_1"].flatten()),
        }
        for name in "conv1", "conv2", "conv3":
            ours[f"{name}.weight"] = theirs[f"{name}_0"].permute(0, 2, 3, 1).flatten(1)
            ours[f"{name}.bias"] = theirs[f"{name}_1"].flatten()
        options = {"block": (side, side), "proposals": proposals, "features": features}
        return _build("paper", options, ours)
    except (KeyError, TypeError, ValueError, RuntimeError, zipfile.BadZipFile) as error:
        raise _damaged(path, error) from None


def _build(kind: str, options: dict, weights: dict[str, Tensor]) -> Decoder:
    with torch.device("meta"):  # allocates nothing, whatever sizes the file claims
        decoder = DECODERS[kind](**options)
    if not all(math.isfinite(w.float().sum()) for w in weights.values()):
        raise ValueError("a weight is NaN or Inf")
    decoder.load_state_dict(
        {name: w.float().contiguous() for name, w in weights.items()}, assign=True
    )
    return decoder


def _damaged(path: Path, error: Exception) -> ValueError:
    cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
    return ValueError(f"{path} is not a usable model: {cause}")
