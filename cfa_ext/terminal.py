"""What the commands show while they work. Users' text is never read as markup."""

import signal
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskID,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
)
from rich.table import Table

from cfa_ext.camera import Camera
from cfa_ext.optics import Optics
from cfa_ext.train import Trainer

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(text: str) -> None:
    console.print(text)


def show_optics(optics: Optics) -> None:
    """Unless they are the paper's, which the tile says in full."""
    if not optics.is_ideal:
        say(optics.describe())


def show_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*columns, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*row)
    Console(markup=False, highlight=False, emoji=False, width=1000).print(table)  # never cut a cell


def show_scores(results: Sequence[dict[str, Any]]) -> None:
    keys = "q25", "q50", "q75", "mean_psnr"
    show_table(
        ["model", "noise", "25%", "median", "75%", "mean dB", "tile"],
        (
            [r["model"], f"{r['noise']:g}", *(f"{r[key]:.2f}" for key in keys), r["pattern"]]
            for r in results
        ),
    )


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
