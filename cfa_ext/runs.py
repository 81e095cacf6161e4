"""`cfa train`: a run folder, from the user's pictures to the model, its history and its report."""

import json
import warnings
from pathlib import Path

import torch

from cfa_ext import report, scores, store, terminal
from cfa_ext.camera import Camera
from cfa_ext.data import ImageSet
from cfa_ext.files import prepare_file, prepare_folder, refuse_existing, remove_partials, write_json
from cfa_ext.loading import MODEL_FILE, load
from cfa_ext.progress import train_visibly
from cfa_ext.ranks import Ranks
from cfa_ext.scenes import read_scenes
from cfa_ext.settings import Settings, first_difference
from cfa_ext.sources import find_images
from cfa_ext.train import Trainer, blank_camera, patch_size

CHECKPOINT_FILE, HISTORY_FILE, REPORT_FILE = "checkpoint.safetensors", "history.json", "report.html"
REPORT_VALUES = 24_000_000  # the report scores about this much, so that it stays quick


def read_pictures(
    paths: list[Path], settings: Settings, least: tuple[int, int], memory: float, role: str
) -> ImageSet:
    pictures = ImageSet.read(paths, settings.encoding, least, memory, settings.optics.channels)
    terminal.say(f"{role} pictures: {pictures.describe()}")
    return pictures


def train_in(folder: Path, trainer: Trainer) -> Camera:
    """Train, going on from the folder's checkpoint if it has one, and store the result there."""
    prepare_folder(folder)
    trainer.checkpoint = folder / CHECKPOINT_FILE
    camera = train_visibly(trainer)
    if trainer.ranks.leads:
        (folder / REPORT_FILE).unlink(missing_ok=True)  # it is of the run that this one replaces
        write_json(folder / HISTORY_FILE, trainer.at.history)
        camera.save(folder / MODEL_FILE)
        remove_partials(folder)
        trainer.checkpoint.unlink(missing_ok=True)
    if trainer.stop:  # it came after the last step
        raise KeyboardInterrupt
    return camera


def train(
    data: Path,
    val: Path | None,
    out: Path,
    settings: Settings,
    device: torch.device,
    resume: bool,
    overwrite: bool,
    memory: float,
    ranks: Ranks,
) -> None:
    finished = _is_finished(out, resume, overwrite)
    blank_camera(settings)  # refuses a hopeless tile before the pictures are read
    paths, held_out = _split(find_images(data, True), find_images(val, True) if val else [])
    for name in MODEL_FILE, HISTORY_FILE, REPORT_FILE:
        prepare_file(out / name, inputs=[])
    terminal.show_optics(settings.optics)
    least = patch_size(settings)
    pictures = read_pictures(paths, settings, least, memory, "Training")
    validation = (
        read_pictures(held_out, settings, least, memory / 4, "Validation") if held_out else None
    )
    trainer = Trainer(settings, pictures, validation, device, ranks=ranks)
    if finished:
        _check_same_run(out, trainer)
        if (out / REPORT_FILE).exists():
            return terminal.say(f"{out} is finished; there is nothing to resume")
    else:
        if overwrite and ranks.leads:
            (out / CHECKPOINT_FILE).unlink(missing_ok=True)
        ranks.wait()
        camera = train_in(out, trainer)
        where = f"{ranks.count} ranks of {device}" if ranks.count > 1 else device
        terminal.say(
            f"Tile {camera.pattern}, {camera.trained['steps']} steps on {where}: "
            f"saved {out / MODEL_FILE}"
        )
    if ranks.leads:
        _report(out, settings, device, validation or pictures, bool(validation))


def _is_finished(out: Path, resume: bool, overwrite: bool) -> bool:
    """Whether `resume` finds the run done. Raises if the folder's run would be lost or mixed."""
    checkpoint, model = (out / CHECKPOINT_FILE).exists(), (out / MODEL_FILE).exists()
    if resume and overwrite:
        raise ValueError("give --resume or --overwrite, not both")
    if not (resume or overwrite) and (checkpoint or model):
        state, advice = ("an unfinished", "--resume, ") if checkpoint else ("a finished", "")
        raise FileExistsError(f"{out} holds {state} run: give {advice}another --out or --overwrite")
    if not (overwrite or checkpoint or model):
        refuse_existing(out, REPORT_FILE)
        if not resume:  # a killed run may have left its history alone
            refuse_existing(out, HISTORY_FILE)
    return resume and model and not checkpoint


def _check_same_run(out: Path, trainer: Trainer) -> None:
    """An `--overwrite` that was killed before its first checkpoint leaves the old model."""
    trained = store.read(out / MODEL_FILE, "model")[0]["trained"]
    # A model records the steps that it took, however its budget was given.
    now = dict(trainer.identity)
    if not (now["steps"] and trained.get("steps")):
        del now["steps"]
    if difference := first_difference(trained, now):
        raise ValueError(f"{out} is a finished run with {difference}: give --overwrite")


def _report(
    out: Path, settings: Settings, device: torch.device, pictures: ImageSet, held_out: bool
) -> None:
    camera, name = load(out, device), out.resolve().name
    paths = pictures.spread(REPORT_VALUES // pictures.channels, scores.PATCH + 2 * scores.BORDER)
    source = (
        "validation pictures" if held_out else "training pictures (give --val for held-out ones)"
    )
    trials = [scores.Trial(name, camera, noise) for noise in sorted(set(settings.noise))]
    scenes = read_scenes(paths, settings.encoding, pictures.channels)
    results = scores.evaluate(trials, scenes) if paths else []
    about = "The {decoder} decoder, after {steps} steps of the {recipe} recipe.".format(
        **camera.trained
    )
    if results:
        terminal.say(f"Scores on {len(paths)} {source}:")
        terminal.show_scores(results)
        about += f" Scores are on {len(paths)} {source}."
    report.write_report(
        out / REPORT_FILE,
        f"Run {name}",
        about,
        settings.optics,
        {name: str(camera.pattern)},
        results,
        report.hardest_crops(trials[-1:], paths, settings.encoding),
        json.loads((out / HISTORY_FILE).read_text()),
    )
    terminal.say(f"Report: {out / REPORT_FILE}")


def _split(data: list[Path], val: list[Path]) -> tuple[list[Path], list[Path]]:
    """Keeps validation pictures out of training, as their folder may lie inside the data's."""
    held_out = {path.resolve() for path in val}
    if rest := [path for path in data if path.resolve() not in held_out]:
        return rest, val
    warnings.warn("--val holds every training picture, so nothing is held out", stacklevel=2)
    return data, []
