"""`cfa compare`: equal training for each tile, noise level and seed, and who wins by how much."""

import hashlib
import itertools
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from cfa_ext import report, runs, scores, terminal, uncertainty
from cfa_ext.camera import Camera
from cfa_ext.data import ImageSet, find_images, read_scenes
from cfa_ext.files import prepare_folder, write_json
from cfa_ext.loading import MODEL_FILE, load
from cfa_ext.settings import LEARN, Settings, check_noise
from cfa_ext.train import Trainer, blank_camera, patch_size

CROP_NOISE = 0.01  # the report's crops are at the level nearest to this


@dataclass(frozen=True)
class Study:
    """`base` holds what every run shares; its noise is the level at which a tile is learned."""

    base: Settings
    patterns: Sequence[str]
    noises: Sequence[float]
    seeds: int

    def entrants(self) -> dict[str, str]:
        """Each distinct tile, or "learn", under the name that the user gave it."""
        names: dict[str, str] = {}
        for name in self.patterns:
            settings = replace(self.base, pattern=name)
            blank_camera(settings)  # refuses a hopeless tile before any training
            names.setdefault(settings.pattern, "learned" if settings.pattern == LEARN else name)
        return {name: tile for tile, name in names.items()}


def compare(data: Path, test: Path, out: Path, study: Study, device: torch.device) -> None:
    entrants, noises, base = study.entrants(), sorted(set(study.noises)), study.base
    for noise in noises:
        check_noise(noise, noise)
    paths, training = find_images(test), find_images(data)
    if shared := {p.resolve() for p in paths} & {p.resolve() for p in training}:
        raise ValueError(f"{min(shared)} is both a training and a test picture")
    for _ in scores.scorable(read_scenes(paths, base.encoding)):
        pass  # a bad test picture is found before the training, not after it
    prepare_folder(out)
    heights, widths = zip(
        *(patch_size(replace(base, pattern=t)) for t in entrants.values()), strict=True
    )
    pictures = runs.read_pictures(training, base.encoding, (max(heights), max(widths)), "Training")
    _claim(out, base, pictures)

    def folder_of(settings: Settings) -> Path:
        tile = settings.pattern.replace("/", "-")
        tile = tile if len(tile) < 100 else hashlib.sha256(tile.encode()).hexdigest()[:16]
        return (
            out
            / "runs"
            / tile
            / f"{settings.decoder}-noise{settings.noise[0]!r}-seed{settings.seed}"
        )

    def camera_for(settings: Settings) -> Camera:
        """Trained now, or found where an interrupted study left it."""
        folder = folder_of(settings)
        if (folder / MODEL_FILE).exists():
            return load(folder, device)
        terminal.say(f"Training {folder}")
        return runs.train_in(folder, Trainer(settings, pictures, device=device))

    history = []
    if "learned" in entrants:  # once, and then retrained like every other tile, as in the paper
        entrants["learned"] = str(camera_for(base).pattern)
        history = json.loads((folder_of(base) / runs.HISTORY_FILE).read_text())

    results, verdicts, crops = [], [], []
    for noise in noises:
        medians, shown = {}, []
        for decoder, (name, tile) in itertools.product(
            dict.fromkeys([base.decoder, "linear"]), entrants.items()
        ):
            recipe = base.recipe if decoder == base.decoder else "fast"
            shared_settings = replace(
                base, pattern=tile, decoder=decoder, recipe=recipe, noise=(noise, noise)
            )
            # The least-squares fit barely varies with the seed.
            seeds = range(base.seed, base.seed + (study.seeds if decoder == base.decoder else 1))
            trials = [
                scores.Trial(name, camera_for(replace(shared_settings, seed=seed)), noise)
                for seed in seeds
            ]
            row = scores.evaluate(trials, read_scenes(paths, base.encoding), base.seed)[0]
            figures = uncertainty.estimates([trial.score for trial in trials])
            row |= {key: figure.value for key, figure in figures.items()}
            row |= {"decoder": decoder, "q50_by_seed": figures["q50"].by_seed.tolist()}
            row["intervals"] = {key: figure.interval(len(paths)) for key, figure in figures.items()}
            results.append(row)
            if decoder == base.decoder:
                medians[name] = figures["q50"]
                shown.append(trials[0])
        verdicts += judge(medians, noise, len(paths), study.seeds > 1 or base.decoder == "linear")
        if noise == min(noises, key=lambda level: abs(level - CROP_NOISE)):
            crops = report.hardest_crops(shown, paths, base.encoding, base.seed)

    write_json(
        out / "results.json",
        {"study": asdict(study), "tiles": entrants, "scores": results, "verdicts": verdicts},
    )
    terminal.show_scores([{**row, "model": f"{row['model']}, {row['decoder']}"} for row in results])
    for verdict in verdicts:
        terminal.say(verdict["text"])
    about = (
        f"The {base.decoder} decoder, trained for {base.steps} steps for each tile, noise level "
        f"and seed ({study.seeds} of them), and scored on the same noisy captures. "
        "The linear decoder is the traditional baseline."
    )
    report.write_report(
        out / "report.html", "Which tile wins?", about, entrants, results, crops, history, verdicts
    )
    terminal.say(f"Report: {out / 'report.html'}")


def judge(
    medians: dict[str, uncertainty.Estimate], noise: float, pictures: int, repeated: bool
) -> list[dict[str, Any]]:
    """A verdict on each pair of tiles. One seed or one picture shows no spread to judge by."""
    verdicts = []
    ranking = sorted(medians, key=lambda name: -medians[name].value)
    for ahead, behind in itertools.combinations(ranking, 2):
        gap = medians[ahead] - medians[behind]
        low, high = gap.interval(pictures)
        measurable = repeated and pictures > 1
        distinct = measurable and low > 0
        claim = (
            f"{ahead} beats {behind}" if distinct else f"{ahead} and {behind} cannot be told apart"
        )
        spread = (
            f"95% interval {low:+.2f} to {high:+.2f}"
            if measurable
            else "that takes two seeds and two test pictures"
        )
        text = f"At noise {noise:g}, {claim}: {gap.value:+.2f} dB ({spread})."
        verdicts.append(
            {
                "noise": noise,
                "ahead": ahead,
                "behind": behind,
                "gap": gap.value,
                "interval": [low, high],
                "distinct": distinct,
                "text": text,
            }
        )
    return verdicts


def _claim(out: Path, base: Settings, pictures: ImageSet) -> None:
    """Runs in a folder are reused, so they must come from the same data and budget."""
    identity = {key: getattr(base, key) for key in ("recipe", "steps", "encoding", "augment")}
    identity["data"] = pictures.fingerprint()
    path = out / "study.json"
    for key, value in json.loads(path.read_text()).items() if path.exists() else ():
        if identity[key] != value:
            raise ValueError(f"{out} holds a study with other {key} ({value}): give another --out")
    write_json(path, identity)
