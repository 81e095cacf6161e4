"""`cfa train`: a run folder, from the user's pictures to the model, its history and its report."""

import functools
import warnings
from pathlib import Path

import torch

from cfa_ext import report, scores, store, terminal
from cfa_ext.camera import Camera
from cfa_ext.data import ImageSet, describe_encodings, find_images, read_scenes
from cfa_ext.files import prepare_folder, write_json
from cfa_ext.loading import MODEL_FILE
from cfa_ext.settings import Settings
from cfa_ext.train import Trainer, blank_camera, patch_size

CHECKPOINT_FILE = "checkpoint.safetensors"
HISTORY_FILE = "history.json"
REPORT_PIXELS = 8_000_000  # the report scores about this much, so that it stays quick


def read_pictures(
    paths: list[Path], encoding: str | None, least: tuple[int, int], role: str
) -> ImageSet:
    pictures = ImageSet.read(paths, encoding, least)
    terminal.say(f"{role} pictures: {describe_encodings(pictures.encodings)}")
    return pictures


def train_in(folder: Path, trainer: Trainer) -> Camera:
    """Train, going on from the folder's checkpoint if it has one, and store the result there."""
    prepare_folder(folder)
    trainer.checkpoint = folder / CHECKPOINT_FILE
    camera = terminal.train_visibly(trainer)
    write_json(folder / HISTORY_FILE, trainer.at.history)
    camera.save(folder / MODEL_FILE)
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
) -> None:
    checkpoint, model = out / CHECKPOINT_FILE, out / MODEL_FILE
    if resume and overwrite:
        raise ValueError("give --resume or --overwrite, not both")
    if resume and model.exists() and not checkpoint.exists():
        trained = store.read(model, "model")[0]["trained"]
        for name, value in settings.stored().items():
            if trained.get(name) != value and (name != "steps" or value):
                raise ValueError(f"{out} is a finished run with other {name} ({trained.get(name)})")
        return terminal.say(f"{out} is finished; there is nothing to resume")
    if not (resume or overwrite) and (checkpoint.exists() or model.exists()):
        state, advice = (
            ("an unfinished", "--resume, ") if checkpoint.exists() else ("a finished", "")
        )
        raise FileExistsError(f"{out} holds {state} run: give {advice}another --out or --overwrite")
    blank_camera(settings)  # refuses a hopeless tile before the pictures are read
    train_paths, val_paths = _split(find_images(data), find_images(val) if val else [])
    read = functools.partial(read_pictures, encoding=settings.encoding, least=patch_size(settings))
    pictures = read(train_paths, role="Training")
    validation = read(val_paths, role="Validation") if val_paths else None
    if overwrite:
        checkpoint.unlink(missing_ok=True)
    trainer = Trainer(settings, pictures, validation, device)
    camera = train_in(out, trainer)
    terminal.say(
        f"Tile {camera.pattern}, {trainer.at.decoder_steps} steps on {device}: saved {model}"
    )

    paths = (validation or pictures).spread(REPORT_PIXELS, scores.PATCH + 2 * scores.BORDER)
    source = (
        "validation pictures" if validation else "training pictures (give --val for held-out ones)"
    )
    trials = [
        scores.Trial(out.resolve().name, camera, noise) for noise in sorted(set(settings.noise))
    ]
    results = scores.evaluate(trials, read_scenes(paths, settings.encoding)) if paths else []
    about = "The {decoder} decoder, after {steps} steps of the {recipe} recipe.".format(
        **camera.trained
    )
    if results:
        terminal.say(f"Scores on {len(paths)} {source}:")
        terminal.show_scores(results)
        about += f" Scores are on {len(paths)} {source}."
    crops = report.hardest_crops(trials[-1:], paths, settings.encoding)
    tiles = {trials[0].name: str(camera.pattern)}
    report.write_report(
        out / "report.html",
        f"Run {trials[0].name}",
        about,
        tiles,
        results,
        crops,
        trainer.at.history,
    )
    terminal.say(f"Report: {out / 'report.html'}")


def _split(data: list[Path], val: list[Path]) -> tuple[list[Path], list[Path]]:
    """Keeps validation pictures out of training, as their folder may lie inside the data's."""
    held_out = {path.resolve() for path in val}
    if rest := [path for path in data if path.resolve() not in held_out]:
        return rest, val
    warnings.warn("--val holds every training picture, so nothing is held out", stacklevel=2)
    return data, []
