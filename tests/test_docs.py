"""The examples in the manual run as written."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

import cfa_ext

from dng import write_dng
from support import cfa, cube, on_two_ranks, photograph

ROOT = Path(__file__).parent.parent
# Each page, and the last file that its examples write.
PAGES = {
    "README.md": "result.png",
    "docs/commands.md": "learned.png",
    "docs/training.md": "runs/shared/report.html",
    "docs/sensors.md": "runs/binned/report.html",
    "docs/spectral.md": "cube.tif",
    "docs/raw.md": "result.png",
    "docs/comparing.md": "study/report.html",
}


@pytest.fixture
def folder(pictures, tmp_path, monkeypatch, quick):
    """The inputs that the examples name."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(pictures, "photos")
    shutil.copy(pictures / "coffee.png", "photo.png")
    write_dng("photo.dng", photograph("coffee")[:, :64, :64].permute(1, 2, 0).numpy())
    Path("held-out").mkdir()
    cfa_ext.write_image("held-out/a.png", photograph("chelsea")[:, :96, :96])
    Path("scene").mkdir()
    for index, band in enumerate(cube(side=232)[:, :96]):
        cfa_ext.write_image(f"scene/{index}.png", band[None])
    for name, columns in ("camera", "R,G,B"), ("xyz", "X,Y,Z"):
        Path(f"{name}.csv").write_text(f"nm,{columns}\n400,0,0,1\n550,0,1,0\n700,1,0,0\n")


def run_page(page):
    """Returns the Python examples' names. Long runs are cut short."""
    text, names = (ROOT / page).read_text().replace("\\\n", ""), {}
    for language, file, code in re.findall(r"```(\w+) ?(.*)\n([^`]*)```", text):
        if file:
            Path(file).write_text(code)
        if language == "python":
            exec(code, names)
        for line in re.sub(r"--steps \d{3,}", "--steps 3", code).splitlines():
            if line.startswith("torchrun "):
                on_two_ranks(*line.removeprefix("torchrun --nproc-per-node 2 -m cfa_ext").split())
            if line.startswith("cfa ") and "gehler-shi" not in line:  # that needs the download
                assert cfa(*shlex.split(line, comments=True)[1:]) == 0, line
    return names


@pytest.mark.parametrize(("page", "result"), PAGES.items())
def test_examples(folder, page, result):
    run_page(page)
    assert Path(result).exists()


def test_the_classifier_learns_a_tile_of_red_and_blue(folder):
    names = run_page("docs/api.md")
    assert names["sensor"].pattern.letters == "RB" and names["accuracy"] > 0.92


def test_the_training_photographs_get_twelve_variants(pictures, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["", str(pictures), str(tmp_path / "varied")])
    runpy.run_path(str(ROOT / "docs/vary_photos.py"))
    assert len({path.read_bytes() for path in tmp_path.glob("varied/coffee-*")}) == 12
    photo, variant = (
        cfa_ext.read_image(path, "linear")
        for path in (pictures / "coffee.png", tmp_path / "varied/coffee-1-BGR-negative.png")
    )
    assert (photo.flip(0) + variant - 1).abs().max() < 1e-6


def test_links_lead_somewhere():
    for page in *ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md"):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
                assert anchor in [h.lower().replace(" ", "-") for h in headings], (page, anchor)
