"""`cfa train`: a run folder, from the user's pictures to the model, its history and its report."""

from pathlib import Path

import torch

from cfa_ext import report, scores, terminal
from cfa_ext.camera import Camera
from cfa_ext.data import ImageSet, describe_encodings, find_images, read_scenes
from cfa_ext.files import prepare_folder, write_json
from cfa_ext.loading import MODEL_FILE
from cfa_ext.settings import Settings
from cfa_ext.train import Trainer, patch_size

CHECKPOINT_FILE = "checkpoint.safetensors"
HISTORY_FILE = "history.json"
REPORT_PIXELS = 8_000_000  # the report scores about this much, so that it stays quick


def read_pictures(source: Path, settings: Settings, role: str) -> ImageSet:
    pictures = ImageSet.read(find_images(source), settings.encoding, patch_size(settings))
    terminal.say(f"{role} pictures: {describe_encodings(pictures.encodings)}")
    return pictures


def train_in(folder: Path, trainer: Trainer, label: str = "") -> Camera:
    """Train, going on from the folder's checkpoint if it has one, and store the result there."""
    prepare_folder(folder)
    trainer.checkpoint = folder / CHECKPOINT_FILE
    camera = terminal.train_visibly(trainer, label)
    write_json(folder / HISTORY_FILE, trainer.at.history)
    camera.save(folder / MODEL_FILE)
    trainer.checkpoint.unlink(missing_ok=True)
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
        return terminal.say(f"{out} is finished; there is nothing to resume")
    if not (resume or overwrite) and (checkpoint.exists() or model.exists()):
        state, advice = (
            ("an unfinished", "--resume, ") if checkpoint.exists() else ("a finished", "")
        )
        raise FileExistsError(f"{out} holds {state} run: give {advice}another --out or --overwrite")
    pictures = read_pictures(data, settings, "Training")
    validation = read_pictures(val, settings, "Validation") if val else None
    if overwrite:
        checkpoint.unlink(missing_ok=True)
    trainer = Trainer(settings, pictures, validation, device)
    camera = train_in(out, trainer)
    terminal.say(
        f"Tile {camera.pattern}, {trainer.at.decoder_steps} steps on {device}: saved {model}"
    )

    paths = (validation or pictures).spread(REPORT_PIXELS, scores.PATCH + 2 * scores.BORDER)
    source = "validation pictures" if val else "training pictures (give --val for held-out ones)"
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
