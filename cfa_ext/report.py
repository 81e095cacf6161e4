"""One self-contained page: the tile as it evolves, crops side by side, and PSNR quantiles."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import torch
from matplotlib.figure import Figure
from torch import Tensor

from cfa_ext import image_files, images, scores
from cfa_ext.files import write_atomically
from cfa_ext.optics import Optics
from cfa_ext.pattern import Pattern

CROPS = 5


def write_report(
    path: Path,
    title: str,
    about: str,
    optics: Optics,
    tiles: dict[str, str],
    results: Sequence[dict[str, Any]],
    crops: Sequence[dict[str, Any]],
    history: Sequence[dict[str, Any]] = (),
    verdicts: Sequence[dict[str, Any]] = (),
) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cfa_ext", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters = dict(optics.filters)
    for tile in tiles.values():
        filters |= optics.for_tile(Pattern.parse(tile, known=tile)).filters
    page = environment.get_template("report.html").render(
        title=title,
        about=about,
        optics=None if optics.is_ideal else optics.describe(),
        results=results,
        crops=crops,
        tiles=tiles,
        evolution=_while_learning(history),
        verdicts=verdicts,
        against_noise=_against_noise(results),
        curves=_curves(history),
        colours={letter: _colour(response) for letter, response in filters.items()},
    )
    write_atomically(path, page.encode(errors="replace"))


def hardest_crops(
    trials: Sequence[scores.Trial], paths: Sequence[Path], encoding: str | None, seed: int = 0
) -> list[dict[str, Any]]:
    """The worst patch of the hardest pictures, by the mean over `trials`, so none is favoured."""
    worst = []
    for index in range(len(paths)):
        mean = torch.stack([trial.score.patches[index] for trial in trials]).mean(0)
        if mean.numel():
            worst.append((mean.min().item(), index, *divmod(int(mean.argmin()), mean.shape[1])))
    rows = []
    for _, index, row, column in sorted(worst)[:CROPS]:
        scene = scores.trim(images.read_scene(paths[index], encoding)[0])
        top, left = (scores.BORDER + scores.PATCH * i for i in (row, column))
        patch = ..., slice(top, top + scores.PATCH), slice(left, left + scores.PATCH)
        cells: list[dict[str, Any]] = [
            {
                "name": "scene",
                "picture": _png(trials[0].camera.sensor.target(scene[patch])),
                "psnr": None,
            }
        ]
        for trial in trials:
            estimate = scores.simulate(
                trial.camera, scene, trial.noise, scores.picture_seed(seed, index)
            )
            psnr = trial.score.patches[index][row, column].item()
            cells.append({"name": trial.name, "picture": _png(estimate[patch]), "psnr": psnr})
        rows.append({"file": paths[index].name, "noise": trials[0].noise, "cells": cells})
    return rows


def _uri(kind: str, content: bytes | memoryview) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _as_rgb(planes: Tensor) -> Tensor:
    """A spectrum is shown by the means of its thirds, of which the last is red."""
    if len(planes) == 3:
        return planes
    thirds = (
        planes.repeat_interleave(3, 0).unflatten(0, (3, -1))
        if len(planes) < 3
        else planes.tensor_split(3)
    )
    return torch.stack([third.mean(0) for third in thirds]).flip(0)


def _png(image: Tensor) -> str:
    return _uri("png", image_files.encode(images.to_srgb(_as_rgb(image.cpu()).numpy()), ".png"))


def _svg(figure: Figure) -> str:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None})
    return _uri("svg+xml", file.getbuffer())


def _colour(response: Sequence[float]) -> str:
    rgb = _as_rgb(torch.tensor(response)).tolist()
    return "#" + "".join(f"{round(50 + 195 * r / max(*rgb, 1e-9)):02x}" for r in rgb)


def _while_learning(history: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """The records from when the tile could still change."""
    return [h for h in history if h["stage"] not in ("fit", "final")]


def _curves(history: Sequence[dict[str, Any]]) -> str | None:
    panels = {"entropy": "Entropy (nats)", "validation": "Median PSNR, hard tile (dB)"}
    panels = {key: label for key, label in panels.items() if sum(bool(h[key]) for h in history) > 1}
    if not panels:
        return None
    figure = Figure(figsize=(4.6 * len(panels), 2.8), layout="constrained")
    for axes, (key, label) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        shown = _while_learning(history) if key == "entropy" else history
        for index, stage in enumerate(dict.fromkeys(h["stage"] for h in history)):
            points = [
                (h["step"], h[key]) for h in shown if h["stage"] == stage and h[key] is not None
            ]
            if points:
                axes.plot(*zip(*points, strict=True), ".-", color=f"C{index}", label=stage)
        axes.set(xlabel="Step", ylabel=label)
        axes.legend(frameon=False, fontsize="small")
    return _svg(figure)


def _against_noise(results: Sequence[dict[str, Any]]) -> str | None:
    """For a study: the medians, and beside them each one's lead, as the gaps are small."""
    if len({r["noise"] for r in results}) < 2 or "decoder" not in results[0]:
        return None
    figure = Figure(figsize=(9.2, 3.4), layout="constrained")
    medians, leads = figure.subplots(1, 2)
    lines: dict[tuple[str, str], dict[float, float]] = {}
    for r in results:
        lines.setdefault((r["model"], r["decoder"]), {})[r["noise"]] = r["q50"]
    names = list(dict.fromkeys(name for name, _ in lines))
    for (name, decoder), line in lines.items():
        style = ".-" if decoder == results[0]["decoder"] else ":"
        colour, first = f"C{names.index(name)}", lines[names[0], decoder]
        medians.plot(
            list(line), list(line.values()), style, color=colour, label=f"{name}, {decoder}"
        )
        leads.plot(list(line), [line[noise] - first[noise] for noise in line], style, color=colour)
    medians.set(xlabel="Noise", ylabel="Median PSNR (dB)")
    leads.set(xlabel="Noise", ylabel=f"Lead over {names[0]} (dB)")
    medians.legend(frameon=False, fontsize="x-small")
    return _svg(figure)
