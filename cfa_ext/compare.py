"""`cfa compare`: equal training for each tile, noise level and seed, and who wins by how much."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from cfa_ext import report, runs, scores, terminal, uncertainty
from cfa_ext.data import ImageSet
from cfa_ext.files import prepare_folder, refuse_existing, write_json
from cfa_ext.loading import MODEL_FILE, load
from cfa_ext.ranks import Ranks
from cfa_ext.scenes import read_scenes
from cfa_ext.settings import DEFAULT_DEPTH, LEARN, Settings, check_noise, first_difference
from cfa_ext.sources import find_images
from cfa_ext.train import Trainer, blank_camera, patch_size

STUDY_FILE, RESULTS_FILE = "study.json", "results.json"
CROP_NOISE = 0.01  # the report's crops are at the level nearest to this


@dataclass(frozen=True)
class Study:
    """`base` is the run that learns a tile, and holds what every other run shares."""

    base: Settings
    patterns: Sequence[str]
    noises: Sequence[float]
    seeds: int

    def entrants(self) -> dict[str, Settings]:
        """Each distinct tile, or "learn", under the name that the user gave it."""
        entrants: dict[str, Settings] = {}
        for name in self.patterns:
            settings = self.base.for_tile(name)
            name, settings = (name, settings) if settings.tile else ("learned", self.base)
            blank_camera(settings)  # refuses a hopeless tile before any training
            if settings not in entrants.values():
                entrants[name] = settings
        if "learned" not in entrants:
            replace(self.base, pattern=self.patterns[0])  # refuses limits that nothing would use
        return entrants

    def runs(self, entrant: Settings, noise: float, decoder: str) -> list[Settings]:
        """One for each seed, but the least-squares baseline barely varies with that."""
        own = decoder == self.base.decoder
        if not own:
            entrant = replace(entrant, decoder=decoder, recipe="fast", depth=DEFAULT_DEPTH)
        return [
            replace(entrant, noise=(noise, noise), seed=entrant.seed + i)
            for i in range(self.seeds if own else 1)
        ]

    @property
    def decoders(self) -> list[str]:
        return list(dict.fromkeys([self.base.decoder, "linear"]))


def compare(
    data: Path,
    test: Path,
    out: Path,
    study: Study,
    device: torch.device,
    memory: float,
    ranks: Ranks,
) -> None:
    """Each rank trains its share of the runs alone. The leader then scores them all."""
    entrants, base = study.entrants(), study.base
    for noise in study.noises:
        check_noise(noise, noise)
    paths, training = find_images(test, cubes=True), find_images(data, cubes=True)
    if shared := {p.resolve() for p in paths} & {p.resolve() for p in training}:
        raise ValueError(f"{min(shared)} is both a training and a test picture")
    # A bad test picture is found before the training, not after it.
    scenes = read_scenes(paths, base.encoding, base.optics.channels)
    paths = [path for path, *_ in scores.scorable(scenes)]
    if not (out / STUDY_FILE).exists():
        refuse_existing(out, RESULTS_FILE, runs.REPORT_FILE, advice="give another --out")
    prepare_folder(out)
    terminal.show_optics(base.optics)
    heights, widths = zip(*map(patch_size, entrants.values()), strict=True)
    pictures = runs.read_pictures(training, base, (max(heights), max(widths)), memory, "Training")
    _claim(out, base, pictures, "learned" in entrants, ranks)

    def train(planned: Iterable[Settings]) -> None:
        """Goes on where an interrupted study stopped."""
        folders = {_folder(out, settings): settings for settings in planned}
        left = [folder for folder in folders if not (folder / MODEL_FILE).exists()]
        if len(ranks.gather(len(left)).unique()) > 1:
            raise ValueError("the ranks see different runs: they need one shared study folder")
        for folder in left[ranks.rank :: ranks.count]:
            terminal.say(f"Training {folder}")
            runs.train_in(folder, Trainer(folders[folder], pictures, device=device))
        ranks.wait()

    def grid(among: Iterable[Settings]) -> list[Settings]:
        cells = itertools.product(study.decoders, among, study.noises)
        return [
            run for decoder, entrant, noise in cells for run in study.runs(entrant, noise, decoder)
        ]

    history = []
    if "learned" in entrants:  # once, and then retrained like every other tile, as in the paper
        others = grid(entrant for entrant in entrants.values() if entrant.tile)
        train([base, *others[: ranks.count - 1]])
        entrants["learned"] = base.for_tile(load(_folder(out, base)).pattern)
        history = json.loads((_folder(out, base) / runs.HISTORY_FILE).read_text())
    train(grid(entrants.values()))
    if ranks.leads:
        _judge_study(out, study, entrants, paths, device, history)


def _folder(out: Path, run: Settings) -> Path:
    tile = str(run.tile or LEARN).replace("/", "-")
    tile = tile if len(tile) < 100 else hashlib.sha256(tile.encode()).hexdigest()[:16]
    return out / "runs" / tile / f"{run.decoder}-noise{run.noise[0]!r}-seed{run.seed}"


def _judge_study(
    out: Path,
    study: Study,
    entrants: dict[str, Settings],
    paths: list[Path],
    device: torch.device,
    history: list[dict[str, Any]],
) -> None:
    base, noises = study.base, sorted(set(study.noises))
    results, verdicts, crops = [], [], []
    for noise in noises:
        medians, shown = {}, []
        for decoder, (name, entrant) in itertools.product(study.decoders, entrants.items()):
            trials = [
                scores.Trial(name, load(_folder(out, run), device), noise)
                for run in study.runs(entrant, noise, decoder)
            ]
            scenes = read_scenes(paths, base.encoding, base.optics.channels)
            row = scores.evaluate(trials, scenes, base.seed)[0]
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

    tiles = {name: str(entrant.tile) for name, entrant in entrants.items()}
    write_json(
        out / RESULTS_FILE,
        {"study": asdict(study), "tiles": tiles, "scores": results, "verdicts": verdicts},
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
        out / runs.REPORT_FILE,
        "Which tile wins?",
        about,
        base.optics,
        tiles,
        results,
        crops,
        history,
        verdicts,
    )
    terminal.say(f"Report: {out / runs.REPORT_FILE}")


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


def _claim(out: Path, base: Settings, pictures: ImageSet, learns: bool, ranks: Ranks) -> None:
    """Runs in a folder are reused, so they must come from the same data, optics and budget."""
    shared = ["recipe", "depth", "steps", "encoding", "augment", "batch", "optics"]
    path = out / STUDY_FILE
    saved = json.loads(path.read_text()) if path.exists() else {}
    identity = {key: base.stored()[key] for key in shared + learns * ["size", "limits"]}
    identity["data"] = pictures.fingerprint()
    learned_before = (out / "runs" / LEARN).exists()
    compared = {
        key: identity[key] for key in identity if learned_before or key not in ("size", "limits")
    }
    if saved and (difference := first_difference(saved, compared)):
        raise ValueError(f"{out} holds a study with {difference}: give another --out")
    if ranks.leads:
        write_json(path, saved | identity)
