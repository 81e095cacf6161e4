"""The container of models and checkpoints: safetensors, with a versioned JSON header."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from cfa_ext.files import StrPath, write_atomically

FORMAT = 2
MAX_BYTES = 2 << 30


def write(
    path: StrPath, kind: str, header: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    metadata = {"cfa_ext": json.dumps({"format": FORMAT, "kind": kind, **header}, allow_nan=False)}
    on_cpu = {name: t.detach().cpu().contiguous() for name, t in tensors.items()}
    write_atomically(path, safetensors.torch.save(on_cpu, metadata))


def read(path: StrPath, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if Path(path).stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_BYTES >> 30} GiB for a {kind}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["cfa_ext"])
            if header["format"] > FORMAT:
                raise ValueError(
                    f"{path} has format {header['format']}, and this release reads up to "
                    f"{FORMAT}: upgrade cfa_ext"
                )
            if header["kind"] != kind:
                raise ValueError(f"{path} is a {header['kind']}, not a {kind}")
            # A copy, so that the tensors do not hang on a mapping of the file.
            return header, {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a cfa_ext {kind}, or is damaged ({error})") from None
