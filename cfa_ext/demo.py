"""`cfa demo`: the whole system, on the photographs that scikit-image ships."""

import time
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import torch

from cfa_ext import images, kernels, report, runs, scores, terminal
from cfa_ext.data import ImageSet
from cfa_ext.files import prepare_folder, refuse_existing, write_json
from cfa_ext.loading import MODEL_FILE
from cfa_ext.progress import train_visibly
from cfa_ext.scenes import read_scenes
from cfa_ext.settings import Settings
from cfa_ext.train import Trainer, patch_size

TRAIN = "astronaut.png", "motorcycle_left.png", "motorcycle_right.png", "ihc.png", "rocket.jpg"
TEST = "chelsea.png", "coffee.png"
NOISE = 0.01
FRAME = 1360, 2000


def demo(out: Path, device: torch.device, minutes: float) -> None:
    train, test = (
        [Path(str(files("skimage"))) / "data" / name for name in names] for names in (TRAIN, TEST)
    )
    settings = Settings(noise=(NOISE, NOISE), minutes=0.56 * minutes, augment=True)
    if not (out / "learned" / MODEL_FILE).exists():  # an earlier demo may be replaced
        refuse_existing(out, "report.html", "scores.json", "frame.png", advice="give another --out")
    for name in "learned", "bayer":
        if any((out / name / file).exists() for file in (runs.HISTORY_FILE, runs.CHECKPOINT_FILE)):
            raise FileExistsError(f"{out / name} holds a run of yours: give another --out")
        prepare_folder(out / name)
    pictures = ImageSet.read(train, None, patch_size(settings))
    terminal.say(f"Training on {device} at noise {NOISE}: {pictures.describe()}")

    trainer = Trainer(settings, pictures, device=device)
    learned = train_visibly(trainer, "learned")
    steps = learned.trained["steps"]
    equal = replace(settings, pattern="bayer", minutes=None, steps=steps)
    bayer = train_visibly(Trainer(equal, pictures, device=device), "bayer")
    trials = [scores.Trial("learned", learned, NOISE), scores.Trial("bayer", bayer, NOISE)]
    for trial in trials:
        trial.camera.save(out / trial.name / MODEL_FILE)

    results = scores.evaluate(trials, read_scenes(test, None))
    terminal.say(f"\nPSNR on {len(test)} photographs that neither was trained on:")
    terminal.show_scores(results)
    write_json(out / "scores.json", results)

    scene = images.read_image(test[-1]).repeat(1, 4, 4)[:, : FRAME[0], : FRAME[1]]
    mosaic = learned.capture(scene, NOISE)
    # The first frame of a size also pays for its memory.
    exact = learned.reconstruct(mosaic, precision="exact")
    start = time.perf_counter()
    frame = learned.reconstruct(mosaic)  # returns when the device is done
    milliseconds = 1000 * (time.perf_counter() - start)
    fast = not torch.equal(frame, exact)
    timing = (
        f"Reconstructed {FRAME[1]}x{FRAME[0]} (2.7 MP) in {milliseconds:.1f} ms on {device}: "
        f"{kernels.path(device, fast)}."
    )
    terminal.say(timing)
    images.write_image(out / "frame.png", frame)

    about = (
        f"Each decoder had {steps} steps on {len(train)} photographs, and is scored on "
        f"{len(test)} others under the same noise. {timing}"
    )
    tiles = {trial.name: str(trial.camera.pattern) for trial in trials}
    crops = report.hardest_crops(trials, test, None)
    report.write_report(
        out / "report.html",
        "A learned tile against Bayer",
        about,
        settings.optics,
        tiles,
        results,
        crops,
        trainer.at.history,
    )
    terminal.say(f"Report: {out / 'report.html'}")
