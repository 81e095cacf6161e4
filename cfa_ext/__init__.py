"""Learn a colour filter array together with the network that reconstructs its images."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cfa_ext import ops, reference
    from cfa_ext.camera import Camera
    from cfa_ext.curves import read_optics
    from cfa_ext.images import read_image, read_pattern, write_image
    from cfa_ext.limits import Limits
    from cfa_ext.loading import load
    from cfa_ext.optics import Optics
    from cfa_ext.pattern import Pattern
    from cfa_ext.raw import read_raw
    from cfa_ext.sensor import Sensor

__all__ = [
    "Camera",
    "Limits",
    "Optics",
    "Pattern",
    "Sensor",
    "load",
    "ops",
    "read_image",
    "read_optics",
    "read_pattern",
    "read_raw",
    "reference",
    "write_image",
]

_HOMES = {
    "Camera": "camera",
    "Limits": "limits",
    "Optics": "optics",
    "Pattern": "pattern",
    "Sensor": "sensor",
    "load": "loading",
    "read_image": "images",
    "read_optics": "curves",
    "read_pattern": "images",
    "read_raw": "raw",
    "write_image": "images",
}


def __getattr__(name: str) -> Any:
    # Names load on first use, so that `cfa --help` does not wait for torch.
    if name in _HOMES:
        return getattr(import_module(f"cfa_ext.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"cfa_ext.{name}")
    raise AttributeError(f"module 'cfa_ext' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
