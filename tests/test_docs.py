"""The examples in the manual run as written."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import cfa_ext

from support import cfa, photograph

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    "page", ["README.md", "docs/api.md", "docs/commands.md", "docs/training.md"]
)
def test_examples(page, pictures, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(pictures, "photos")
    shutil.copy(pictures / "coffee.png", "photo.png")
    Path("held-out").mkdir()
    cfa_ext.write_image("held-out/a.png", photograph("chelsea")[:, :96, :96])
    blocks = re.findall(r"```(python|sh)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    names = {}
    for language, code in blocks:
        if language == "python":
            exec(code, names)
        for line in code.splitlines():
            if line.startswith("cfa "):
                assert cfa(*shlex.split(line, comments=True)[1:]) == 0, line
    assert Path("result.png").exists() or Path("runs/mine/report.html").exists()


def test_links_lead_somewhere():
    for page in ROOT / "README.md", *(ROOT / "docs").glob("*.md"):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
                assert anchor in [h.lower().replace(" ", "-") for h in headings], (page, anchor)
