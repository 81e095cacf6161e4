"""Writing files so that a crash or a full disk never leaves half of one."""

import json
import os
import tempfile
import uuid
from collections.abc import Iterable
from pathlib import Path

StrPath = str | os.PathLike[str]
MAX_TEXT_BYTES = 256 << 20
ADVICE = "give another --out, or --overwrite"


def write_atomically(path: StrPath, content: bytes | memoryview) -> None:
    path = Path(path)
    if path.exists() and not path.is_file():  # a pipe or a terminal cannot be replaced
        path.write_bytes(content)
        return
    path = path.resolve() if path.is_symlink() else path
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def remove_partials(folder: Path) -> None:
    """Clears what a killed process was writing, in a folder that no other is writing to."""
    for partial in folder.glob(f".{'[0-9a-f]' * 32}.partial"):
        partial.unlink()


def read_text(path: Path, what: str) -> str:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise ValueError(
            f"{path} is too large to be {what}: the limit is {MAX_TEXT_BYTES >> 20} MiB"
        )
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not {what} in UTF-8") from None


def write_json(path: StrPath, value: object) -> None:
    write_atomically(path, (json.dumps(value, indent=1, allow_nan=False) + "\n").encode())


def prepare_folder(folder: Path) -> None:
    """Create it and show that it takes files, before any work is spent."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = "it is a file" if folder.is_file() else error.strerror
        raise OSError(f"cannot write in {folder}: {cause}") from None


def refuse_existing(folder: Path, *names: str, advice: str = ADVICE) -> None:
    for name in names:
        if (folder / name).exists():
            raise FileExistsError(f"{folder / name} would be lost: {advice}")


def prepare_file(path: Path, inputs: Iterable[Path]) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder")
    if path.exists() and any(other.exists() and path.samefile(other) for other in inputs):
        raise FileExistsError(f"cannot write {path}: it is an input")
    if path.is_file() or not path.exists():
        prepare_folder(path.parent)
