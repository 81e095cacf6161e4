"""What the commands show while they work. Users' text is never read as markup."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from cfa_ext.optics import Optics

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
