"""The `cfa` command. Each subcommand imports what it needs, so that `--help` is instant."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Context, Option

if TYPE_CHECKING:
    from cfa_ext.settings import Settings

app = typer.Typer(
    help="Learn a colour filter array with its decoder, compare tiles, and reconstruct frames.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

Encoding = StrEnum("Encoding", ["srgb", "linear"])
DecoderName = StrEnum("DecoderName", ["paper", "conv", "linear"])
Recipe = StrEnum("Recipe", ["fast", "paper"])
Precision = StrEnum("Precision", ["fast", "exact"])

TILE_HELP = "A name such as RGGB, cfz or chakrabarti, or rows such as GB/RG."
MODEL_HELP = "A shipped name, a model file or a run folder."
Data = Annotated[Path, Argument(help="A folder of pictures, one picture, or a text list of them.")]
Device = Annotated[
    str | None, Option(help="cpu, cuda or cuda:N. Default: the GPU if there is one.")
]
ReadAs = Annotated[
    Encoding | None, Option(help="Default: 8-bit pictures are sRGB, deeper ones linear.")
]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="Seeds every random choice.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what would otherwise be refused.")]
Augment = Annotated[bool, Option("--augment", help="Vary exposure, white balance and saturation.")]
Jitter = Annotated[float | None, Option(help="Augment at this strength, from 0 to 1.")]
Depth = Annotated[int, Option(help="The conv decoder's blocks: more are better and slower.")]
Out = Annotated[Path, Option(help="A picture's name for one input; otherwise a folder.")]
Size = Annotated[str, Option(help="Of a learned tile: ROWSxCOLUMNS.")]
Pins = Annotated[
    list[str] | None, Option(help="Repeatable: a site 0,3=R, or rows G./.G that repeat.")
]
Counts = Annotated[list[str] | None, Option(help="Repeatable: a filter's sites, as W=8:24.")]
Binnable = Annotated[bool, Option("--binnable", help="Give each 2x2 block one filter.")]
Filters = Annotated[
    str | None, Option(help="A CSV file of transmittances, or built-in letters. Default: RGBW.")
]
Target = Annotated[Path | None, Option(help="A CSV file of curves to project the scenes on.")]
Bands = Annotated[str | None, Option(help="The wavelengths of spectral scenes: FIRST:LAST in nm.")]
Exposure = Annotated[float | None, Option(help="Above 1, unfiltered pixels clip first.")]
FullWell = Annotated[float | None, Option(help="Electrons at full scale; adds shot noise.")]
Batch = Annotated[int | None, Option(help="Patches a step, over all ranks. Default: the recipe's.")]
Memory = Annotated[
    float | None, Option(help="GiB of pictures to hold; more stream. Default: a third of memory.")
]


@app.command()
def demo(
    out: Annotated[Path, Option(help="The folder to write.")] = Path("cfa-demo"),
    minutes: Annotated[float, Option(help="Training time in all.")] = 1.75,
    device: Device = None,
) -> None:
    """Learn a tile, compare it with Bayer and time a 2.7 MP frame."""
    from cfa_ext import demo, kernels

    demo.demo(out, kernels.choose_device(device), minutes)


@app.command()
def train(
    context: Context,
    data: Data,
    out: Annotated[Path, Option(help="The run folder.")],
    val: Annotated[Path | None, Option(help="Held-out pictures to validate on.")] = None,
    pattern: Annotated[str, Option(help=f"learn, or a tile. {TILE_HELP}")] = "learn",
    decoder: DecoderName = DecoderName.paper,
    depth: Depth = 4,
    recipe: Recipe = Recipe.fast,
    noise: Annotated[str, Option(help="A deviation S, or a range LO:HI.")] = "0.01",
    minutes: Annotated[float | None, Option(help="Default: 3 for the fast recipe.")] = None,
    steps: Annotated[int | None, Option(help="In place of --minutes; repeatable exactly.")] = None,
    augment: Augment = False,
    jitter: Jitter = None,
    seed: Seed = 0,
    resume: Annotated[bool, Option("--resume", help="Go on from the run's checkpoint.")] = False,
    overwrite: Overwrite = False,
    size: Size = "8x8",
    pin: Pins = None,
    count: Counts = None,
    binnable: Binnable = False,
    filters: Filters = None,
    target: Target = None,
    bands: Bands = None,
    exposure: Exposure = 1.0,
    full_well: FullWell = None,
    batch: Batch = None,
    memory: Memory = None,
    encoding: ReadAs = None,
    device: Device = None,
) -> None:
    """Train a decoder, and by default learn its tile too."""
    from cfa_ext import runs
    from cfa_ext.settings import parse_noise

    settings = _settings(context, pattern=pattern, noise=parse_noise(noise), minutes=minutes)
    with _resources(device, memory) as (where, gibibytes, ranks):
        runs.train(data, val, out, settings, where, resume, overwrite, gibibytes, ranks)


@app.command("eval")
def evaluate(
    data: Data,
    model: Annotated[list[str], Option(help=f"{MODEL_HELP} Repeatable.")],
    noise: Annotated[
        list[float] | None, Option(help="Repeatable. Default: each model's own.")
    ] = None,
    json: Annotated[Path | None, Option(help="Also write the scores here.")] = None,
    pattern: Annotated[str | None, Option(help="The tile of an .npz model.")] = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    encoding: Annotated[
        Encoding | None, Option(help="Default: as the models were trained.")
    ] = None,
    device: Device = None,
) -> None:
    """Score models on the same simulated captures."""
    from cfa_ext import files, kernels, loading, scores, terminal
    from cfa_ext.scenes import readable_scenes
    from cfa_ext.settings import check_noise
    from cfa_ext.sources import find_images

    for level in noise or []:
        check_noise(level, level)
    if pattern and not any(map(loading.lacks_tile, model)):
        raise ValueError("--pattern is only for .npz models; any other knows its tile")
    cameras = {
        name: loading.load(
            name, kernels.choose_device(device), pattern if loading.lacks_tile(name) else None
        )
        for name in model
    }
    channels = max(camera.sensor.optics.channels for camera in cameras.values())
    paths = find_images(data, cubes=channels > 3)
    if json:
        files.prepare_file(json, inputs=[data, *paths, *map(loading.find, model)])
        if not (overwrite or scores.may_replace(json)):
            raise FileExistsError(f"{json} holds no scores: give another --json, or --overwrite")
    if len({(c.sensor.optics.channels, c.sensor.optics.target) for c in cameras.values()}) > 1:
        raise ValueError(
            "the models have different scenes or targets, so their scores do not compare"
        )
    encodings = (
        {encoding.value} if encoding else {c.trained.get("encoding") for c in cameras.values()}
    )
    if len(encodings) > 1:
        raise ValueError("the models were trained with different encodings: give --encoding")
    trials = [
        scores.Trial(name, camera, level)
        for name, camera in cameras.items()
        for level in noise or sorted(set(camera.noise))
    ]
    errors: list[Exception] = []
    scenes = readable_scenes(paths, encodings.pop(), channels, errors)
    results = scores.evaluate(trials, scenes, seed)
    terminal.say(f"{results[0]['pictures']} pictures, encoding {results[0]['encoding']}")
    terminal.show_scores(results)
    if json:
        files.write_json(json, results)
    _finish(errors)


@app.command()
def compare(
    context: Context,
    data: Data,
    test: Annotated[Path, Option(help="The pictures to score on.")],
    out: Annotated[Path, Option(help="The study's folder; finished runs in it are reused.")],
    pattern: Annotated[list[str], Option(help=f"Repeatable: learn, or a tile. {TILE_HELP}")],
    noise: Annotated[list[float] | None, Option(help="Repeatable. Default: 0.01.")] = None,
    seeds: Annotated[int, Option(min=1, help="Decoders for each tile and noise level.")] = 3,
    steps: Annotated[int, Option(help="For each decoder.")] = 2000,
    learn_noise: Annotated[float, Option(help="The level at which the tile is learned.")] = 0.01,
    decoder: DecoderName = DecoderName.paper,
    depth: Depth = 4,
    recipe: Recipe = Recipe.fast,
    augment: Augment = False,
    jitter: Jitter = None,
    seed: Seed = 0,
    size: Size = "8x8",
    pin: Pins = None,
    count: Counts = None,
    binnable: Binnable = False,
    filters: Filters = None,
    target: Target = None,
    bands: Bands = None,
    exposure: Exposure = 1.0,
    full_well: FullWell = None,
    batch: Batch = None,
    memory: Memory = None,
    encoding: ReadAs = None,
    device: Device = None,
) -> None:
    """Train equally for several tiles, and say which wins."""
    from cfa_ext import compare

    base = _settings(context, noise=(learn_noise, learn_noise))
    study = compare.Study(base, pattern, noise or [0.01], seeds)
    with _resources(device, memory) as resources:
        compare.compare(data, test, out, study, *resources)


@app.command()
def gehler_shi(
    download: Annotated[Path, Argument(help="The folder with Shi and Funt's 568 PNG files.")],
    out: Annotated[Path, Option(help="The folder to write train, val and test in.")],
) -> None:
    """Preprocess and split Gehler-Shi as the paper did."""
    from rich.progress import track

    from cfa_ext import gehler_shi

    written = list(track(gehler_shi.prepare(download, out), "Preparing", total=568))
    print(f"Wrote {len(written)} linear pictures to {out}; use them with --encoding linear")


@app.command()
def capture(
    image: Annotated[list[Path], Argument(help="Pictures, or folders or lists of them.")],
    out: Out,
    pattern: Annotated[str | None, Option(help=TILE_HELP)] = None,
    model: Annotated[str | None, Option(help="In place of --pattern: this model's sensor.")] = None,
    noise: Annotated[
        float | None, Option(help="The read noise's deviation. Default: 0, or the model's least.")
    ] = None,
    filters: Filters = None,
    bands: Bands = None,
    exposure: Exposure = None,
    full_well: FullWell = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    encoding: ReadAs = None,
    device: Device = None,
) -> None:
    """Simulate the mosaics that a sensor would record."""
    from cfa_ext import frames, kernels, loading
    from cfa_ext.curves import read_optics
    from cfa_ext.sensor import Sensor

    if model and not (pattern or filters or bands or full_well) and exposure is None:
        camera = loading.load(model)
        sensor, default_noise = camera.sensor, camera.trained.get("noise", [0.0])[0]
    elif pattern and not model:
        channels = _channels(image[0]) if filters else 3
        optics = read_optics(
            filters, None, channels, bands, 1.0 if exposure is None else exposure, full_well
        )
        sensor, default_noise = Sensor(pattern, optics=optics), 0.0
    else:
        raise ValueError("give --pattern with any options for its optics, or --model without them")
    where, noise = kernels.choose_device(device), default_noise if noise is None else noise
    _finish(frames.capture(image, out, overwrite, where, sensor, noise, seed, encoding))


@app.command()
def reconstruct(
    mosaic: Annotated[
        list[Path], Argument(help="One-channel pictures or RAW files, or folders or lists of them.")
    ],
    out: Out,
    model: Annotated[
        str | None, Option(help=f"{MODEL_HELP} Default: a shipped one for the tile.")
    ] = None,
    pattern: Annotated[
        str | None,
        Option(help="The tile at the mosaic's first pixel. Default: the file's, else the model's."),
    ] = None,
    precision: Precision = Precision.fast,
    overwrite: Overwrite = False,
    encoding: Annotated[
        Encoding | None,
        Option(help="Of the output: 8-bit sRGB, the default for colour, or linear."),
    ] = None,
    device: Device = None,
) -> None:
    """Reconstruct colour pictures from mosaics."""
    from cfa_ext import frames, kernels

    where = kernels.choose_device(device)
    _finish(frames.reconstruct(mosaic, out, overwrite, where, model, pattern, precision, encoding))


@app.command()
def info() -> None:
    """Say what was built, what will run, and why."""
    from importlib.metadata import version

    from cfa_ext import kernels

    for name, value in {"cfa_ext": version("cfa_ext"), **kernels.describe()}.items():
        print(f"{name + ':':<17}{value}")


def _channels(data: Path) -> int:
    """Of the first scene; the others must agree with it."""
    from cfa_ext import images, sources

    return len(images.read_scene(sources.find_images(data, cubes=True)[0])[0])


def _settings(context: Context, **own: Any) -> "Settings":
    """From the options that `train` and `compare` share, and their `own`."""
    from cfa_ext.curves import read_optics
    from cfa_ext.limits import Limits
    from cfa_ext.settings import Settings, parse_size

    given = context.params
    plain = "decoder", "depth", "recipe", "steps", "seed", "encoding", "batch"
    physical = "filters", "target", "bands", "exposure", "full_well"
    return Settings(
        **own,
        **{name: given[name] for name in plain},
        augment=float(given["augment"]) if given["jitter"] is None else given["jitter"],
        size=parse_size(given["size"]),
        limits=Limits(given["pin"] or (), given["count"] or (), given["binnable"]),
        optics=read_optics(
            channels=_channels(Path(given["data"])), **{name: given[name] for name in physical}
        ),
    )


@contextmanager
def _resources(device: str | None, memory: float | None) -> Iterator[tuple[Any, float, Any]]:
    """The device, the GiB for pictures, and the ranks, of which only the leader speaks."""
    from cfa_ext import data, kernels, ranks, terminal

    if memory is not None and not memory > 0:
        raise ValueError("--memory must be above zero")
    where = kernels.choose_device(device)
    with ranks.joined(where) as team:
        terminal.console.quiet = not team.leads
        yield where, memory or data.default_memory(), team


def _finish(errors: list[Exception]) -> None:
    for error in errors:
        _complain("error", error)
    raise typer.Exit(1 if errors else 0)


def _complain(kind: str, problem: object) -> None:
    if isinstance(problem, OSError) and problem.filename:
        problem = f"{problem.filename}: {problem.strerror}"
    print(f"{kind}: {' '.join(str(problem).splitlines())}", file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
        try:
            sys.exit(int(app(arguments or ["--help"], prog_name="cfa", standalone_mode=False) or 0))
        except (ValueError, OSError, ArithmeticError, MemoryError, ImportError) as error:
            _complain("error", error)
            sys.exit(1)
        except Exception as error:
            if hasattr(error, "format_message"):  # a usage error; typer does not export its class
                _complain("error", error.format_message())
                sys.exit(2)
            from torch import OutOfMemoryError

            if not isinstance(error, OutOfMemoryError):
                raise
            _complain("error", error)
            sys.exit(1)
