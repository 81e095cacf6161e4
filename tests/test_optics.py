"""A user's filters, physical noise, and how both travel with a model."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import cfa_ext
from cfa_ext import Optics, Sensor, read_optics
from cfa_ext.camera import capture
from cfa_ext.data import ImageSet
from cfa_ext.design import LinearError
from cfa_ext.sources import find_images

from support import cfa

ROWS = [["R", 0.9, 0.125, 0.0], ["G", 0.25, 0.75, 0.125], ["B", 0.0, 0.25, 0.5]]
NAMES = ["channel", "Red", "Green", "Blue"]


def csv_file(folder, text):
    (folder / "f.csv").write_bytes(text.encode())
    return folder / "f.csv"


@given(
    st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", ","), (", ", ".")]),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n", "{0}{0}\r\n"]),
    st.sampled_from(["", "Measured in 2026\n", "Sensor A; lot 3, wafer 2\n\n", "2026{0}{0}{0}\n"]),
    st.sampled_from(["", "\ufeff"]),
    st.sampled_from(["{}", '"{}"']),
    st.permutations(ROWS),
    st.booleans(),
)
def test_a_csv_reads_the_same_however_it_was_saved(
    tmp_path, marks, end, title, bom, quoted, rows, percent
):
    delimiter, point = marks

    def cell(value):
        text = value if isinstance(value, str) else f"{100 * value:g}%" if percent else str(value)
        return quoted.format(text.replace(".", point))

    body = "".join(delimiter.join(map(cell, row)) + end for row in [NAMES, *rows])
    optics = read_optics(csv_file(tmp_path, (bom + title + body).format(delimiter)))
    assert optics.names == {"R": "Red", "G": "Green", "B": "Blue"}
    assert_close(3 * np.array(list(optics.filters.values())).T, np.array([r[1:] for r in ROWS]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "row of names"),
        ("R,1,0\nG,0,1\nB,0,0", "row of names"),
        ("nm,A,A\n400,1,1\n700,1,1", "name of its own"),
        ("nm,A\n400,0,5\n700,0,5", "line 2.*decimal commas"),
        ("nm,A,B\n400,0.5,0.5\n700,0.5", "line 3: 1 values under 2"),
        ("nm,A\n400,nan\n700,1", "line 2: 'nan' is not a number"),
        ("nm,A\n400,1\n400,1", "line 3: a second row"),
        ("um,A\n0.4,1\n0.7,1", "wavelength in nm"),
        ("nm,A\n400,87\n700,10", "percentages"),
        ("nm,A\n500,1\n700,1", "covers 500 to 700"),
        ("nm,A\n400,0\n700,0", "passes none"),
        ("c,A\nR,1\nG,1", "three rows"),
        ("nm," + ",".join(f"f{i}" for i in range(33)) + "\n400" + ",1" * 33, "limit of 32"),
    ],
)
def test_a_bad_csv_names_the_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read_optics(csv_file(tmp_path, text))


def test_resampling_keeps_slopes_narrow_peaks_and_exact_rows(tmp_path):
    def responses(wavelengths, values, **scene):
        rows = "".join(f"{w},{v}\n" for w, v in zip(wavelengths, values, strict=True))
        optics = read_optics(csv_file(tmp_path, "nm,A\n" + rows), **scene)
        return np.array(optics.filters["A"]) * optics.channels

    assert_close(responses([800, 300], [1, 0], channels=31), np.linspace(0.2, 0.8, 31))
    assert_close(responses([300, 800], [0, 1]), np.array([0.7, 0.5, 0.3]))  # R, G, B
    fine = np.arange(380, 721)
    peak = responses(fine, 1.0 * (abs(fine - 503) <= 1), channels=31)
    assert peak[10] == pytest.approx(0.3) and peak.sum() == pytest.approx(0.3)
    values = np.random.default_rng(0).random(5)
    assert_close(responses([420, 450, 530, 600, 900], values, channels=5), values)
    assert_close(responses([0.5e3, 900], [0, 1], channels=5, bands="900:500"), np.linspace(1, 0, 5))


def test_filters_get_letters(tmp_path):
    names = "Red,Green 1,Green 2,b,Clear,850 nm"
    rows = "".join(f"{colour},1,1,1,1,1,1\n" for colour in "RGB")
    optics = read_optics(csv_file(tmp_path, f",{names}\n{rows}"))
    assert optics.letters == "RADBCE"
    assert str(Sensor("RC/CW", optics=optics).pattern) == "RC/CW"
    with pytest.raises(ValueError, match=r"has G; the filters are R \(Red\), A \(Green 1\)"):
        Sensor("bayer", optics=optics)
    assert read_optics("rgb cmy").letters == "RGBCMY"
    with pytest.raises(ValueError, match="cyan or clear"):
        read_optics("RGBC")


def test_shot_noise_grows_with_the_light_in_capture_and_in_training(device):
    sensor = Sensor("RW", optics=Optics(full_well=400)).to(device)
    pixels = torch.full((3 * 64 * 64,), 39321, dtype=torch.uint16)  # 0.6
    pictures = ImageSet(pixels, torch.tensor([[0, 64, 64]]), [], {}).to(device)
    scene, light = pictures.cut(sensor, 0, 0, (32, 64, 64), (0.02, 0.02))
    for mosaic in sensor.select(light), sensor(scene, 0.02):
        for site, level in enumerate((0.2, 0.6)):
            assert mosaic[..., site::2].mean().item() == pytest.approx(level, abs=1e-3)
            assert mosaic[..., site::2].var().item() == pytest.approx(4e-4 + level / 400, rel=0.03)


def test_exposure_clips_unfiltered_pixels_first():
    scene = torch.tensor([0.2, 0.2, 0.8, 0.8]).expand(3, 1, 4)
    got = capture(Sensor("RW", optics=Optics(exposure=3)), scene, 0)
    assert_close(got, torch.tensor([[[0.2, 0.6, 0.8, 1.0]]]))


def test_the_design_counts_shot_noise_and_clipping_against_white(pictures):
    data = ImageSet.read(find_images(pictures), None, (12, 12))

    def whites_lead(optics, noise):
        errors = []
        for tile in "bayer", "cfz":
            sensor = Sensor(tile, optics=optics)
            scenes = data.cut(sensor, 0, 0, (6000, 12, 12))[0]
            errors.append(LinearError([scenes], sensor, (4, 4), noise)().item())
        return errors[0] - errors[1]

    plain = whites_lead(Optics(), 0.02)
    assert plain > whites_lead(Optics(full_well=200), 0) + 0.1  # as noisy, in colour pixels
    assert plain > whites_lead(Optics(exposure=3), 0.06) + 0.1


def test_optics_travel_with_the_model_through_every_command(pictures, tmp_path, quick, capsys):
    table = "c,<b>Amber,Teal,Violet\nR,0.9,0.1,0.4\nG,0.5,0.8,0\nB,0,0.6,0.9\n"
    options = "--filters", csv_file(tmp_path, table), "--exposure", 1.5, "--full-well", 5000
    tile, run, photo = ("--pattern", "at/vw"), tmp_path / "run", pictures / "coffee.png"
    assert cfa("train", pictures, "--out", run, "--decoder", "linear", *tile, *options) == 0
    page = (run / "report.html").read_text()
    assert "&lt;b&gt;Amber" in page and "<b>Amber" not in page

    assert cfa("capture", photo, "--out", tmp_path / "a.png", "--noise", 0.01, *tile, *options) == 0
    (tmp_path / "f.csv").unlink()
    assert cfa("capture", photo, "--out", tmp_path / "b.png", "--model", run) == 0
    assert (tmp_path / "a.png").read_bytes() == (tmp_path / "b.png").read_bytes()
    assert cfa("reconstruct", tmp_path / "a.png", "--out", tmp_path / "c.png", "--model", run) == 0
    error = cfa_ext.read_image(tmp_path / "c.png") - cfa_ext.read_image(photo)
    assert error.square().mean().sqrt() < 0.04

    assert cfa("eval", pictures, "--model", run, "--json", tmp_path / "s.json") == 0
    [row] = json.loads((tmp_path / "s.json").read_text())
    assert (row["exposure"], row["full_well"], row["pattern"]) == (1.5, 5000, "AT/VW")
    assert f"{row['q50']:.2f}" in page


def test_a_mosaic_through_other_filters_is_refused(pictures, tmp_path, capsys):
    filters = csv_file(tmp_path, "\n".join(",".join(map(str, row)) for row in [NAMES, *ROWS]))
    capturing = "capture", pictures / "coffee.png", "--pattern", "RGGB", "--out", tmp_path / "m.png"
    reconstructing = "reconstruct", tmp_path / "m.png", "--out", tmp_path / "r.png"
    assert cfa(*capturing, "--filters", filters) == 0 and cfa(*reconstructing) == 1
    assert "other filters" in capsys.readouterr().err
    assert cfa(*capturing, "--exposure", 2, "--full-well", 900) == 0 and cfa(*reconstructing) == 0
