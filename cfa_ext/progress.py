"""Runs a trainer at the terminal."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.progress import (
    BarColumn,
    Progress,
    TaskID,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
)

from cfa_ext.camera import Camera
from cfa_ext.terminal import console
from cfa_ext.train import Trainer


def train_visibly(trainer: Trainer, label: str = "") -> Camera:
    """Run with a bar for each stage. Ctrl-C saves the checkpoint before it stops the run."""
    columns = (
        TextColumn("{task.description:<7}", markup=False),
        BarColumn(20),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    bars: dict[str, TaskID] = {}
    with (
        Progress(*columns, console=console, auto_refresh=False) as progress,
        _stop_on_interrupt(trainer),
    ):

        def watch(stage: str, done: float, history: list[dict[str, Any]]) -> None:
            if stage not in bars:
                bars[stage] = progress.add_task(f"{label} {stage}".strip(), total=1, note="")
            last = history[-1]
            notes = [f"step {trainer.at.step}"]
            notes += [f"entropy {last['entropy']:.2f}"] if last["entropy"] else []
            notes += [f"{last['validation']:.2f} dB"] if last["validation"] else []
            progress.update(bars[stage], completed=done, note=", ".join(notes), refresh=True)

        return trainer.run(watch)


@contextmanager
def _stop_on_interrupt(trainer: Trainer) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    kinds = signal.SIGINT, signal.SIGTERM  # schedulers and torchrun send the second
    previous = [signal.signal(kind, lambda *_: setattr(trainer, "stop", True)) for kind in kinds]
    try:
        yield
    finally:
        for kind, handler in zip(kinds, previous, strict=True):
            signal.signal(kind, handler)
