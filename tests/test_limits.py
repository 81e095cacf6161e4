"""Learned tiles of any size, and manufacturing limits on them."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cfa_ext import Limits, Optics, Pattern, Sensor, load, read_optics
from cfa_ext.data import ImageSet
from cfa_ext.design import LinearError
from cfa_ext.settings import Settings
from cfa_ext.sources import find_images
from cfa_ext.train import Trainer

from support import cfa, decibels, photograph


@pytest.fixture(scope="module")
def data(pictures):
    return ImageSet.read(find_images(pictures), None, (64, 64))


letters = st.sampled_from("RGB")


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.integers(0, 1), st.integers(0, 1), letters), max_size=2),
    st.dictionaries(letters, st.tuples(st.integers(0, 3), st.integers(0, 4)), max_size=3),
    st.booleans(),
)
def test_the_hard_tile_is_the_best_that_meets_the_limits_or_none_does(pins, counts, binnable):
    side = 2 if binnable else 1
    bounds = {
        key: (low * side**2, high * side**2 + side - 1) for key, (low, high) in counts.items()
    }
    permitted = [
        cells
        for cells in map("".join, itertools.product("RGB", repeat=4))
        if all(cells[2 * y + x] == letter for y, x, letter in pins)
        and all(low <= cells.count(key) <= high for key, (low, high) in counts.items())
    ]
    limits = Limits(
        [f"{side * y + side - 1},{side * x}={letter}" for y, x, letter in pins],
        [f"{key}={low}:{high}" for key, (low, high) in bounds.items()],
        binnable,
    )
    arguments = None, (2 * side, 2 * side), read_optics("RGB"), limits
    if not permitted:
        with pytest.raises(ValueError, match=r"cannot be met|two filters"):
            Sensor(*arguments)
        return
    sensor = Sensor(*arguments)
    logits = sensor.logits.detach().flatten(1)
    best = max(permitted, key=lambda c: sum(logits["RGB".index(f), i] for i, f in enumerate(c)))
    rows = ["".join(letter * side for letter in best[i : i + 2]) for i in (0, 2)]
    assert sensor.pattern.rows == tuple(row for row in rows for _ in range(side))
    scene = torch.rand(3, 5, 7)
    assert torch.equal(sensor.eval()(scene), Sensor(sensor.pattern)(scene))


def test_soft_counts_hold_while_a_tile_is_learned(device):
    sensor = Sensor(size=(4, 4), limits=Limits(["G./.."], ["W=:3", "B=5"])).to(device)
    optimiser = torch.optim.Adam(sensor.parameters(), 0.05)
    for _ in range(30):
        optimiser.zero_grad()
        (-sensor(torch.full((3, 4, 4), 0.5, device=device)).sum()).backward()  # W is brightest
        optimiser.step()
    shares = sensor.select(torch.eye(4, device=device)[..., None, None].expand(4, 4, 4, 4))[:, 0]
    assert shares[3].sum() < 3.1 and shares[2].sum().item() == pytest.approx(5, abs=0.1)
    assert shares[1, ::2, ::2].min() == 1


def test_a_sweep_trades_filters_when_every_count_is_fixed(data):
    sensor = Sensor(size=(2, 4), limits=Limits(counts=["R=2", "G=2", "B=2", "W=2"])).eval()
    sensor.commit(torch.tensor([[0, 0, 1, 1], [2, 2, 3, 3]]))
    judge = LinearError(data.cut(sensor, 0, 0, (3000, 12, 12))[:1], sensor, (4, 4), 0.01)
    before = judge().item()
    tracked = judge.sweep().item()
    assert tracked == pytest.approx(judge().item(), abs=1e-6) and tracked < before - 0.01
    assert sorted("".join(sensor.pattern.rows)) == sorted("RRGGBBWW")


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_the_saved_tile_meets_the_limits(pictures, tmp_path, quick, recipe):
    limits = "--binnable", "--pin", "3,5=b", "--count", "W=4:9", "--count", "G=12:"
    budget = "--recipe", recipe, "--steps", 5, "--size", "6x8"
    assert cfa("train", pictures, "--out", tmp_path, *budget, *limits) == 0
    tile = load(tmp_path).pattern
    rows, sites = tile.rows, "".join(tile.rows)
    assert tile.period == (6, 8) and rows[3][5] == "B"
    assert 4 <= sites.count("W") <= 9 and sites.count("G") >= 12
    assert rows[::2] == rows[1::2] and sites[::2] == sites[1::2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--count W=40: --count G=30:", "need 70 sites in all, and the tile has 64"),
        ("--pin G./.. --count G=:8", "G needs at least 16"),
        ("--binnable --count R=5:7", "R needs at least 8"),
        ("--binnable --size 5x6", "even sides"),
        ("--binnable --pin 0,0=R --pin 1,1=B", "two filters"),
        ("--count W=63", "three independent filters"),
        ("--count R=0 --count B=0", "three independent filters"),
        ("--size 1x2", "three independent filters"),
        ("--pin 8,0=R", "outside"),
        ("--pin G../...", "do not divide"),
        ("--count Y=3", "names Y"),
        ("--count W", "a count is"),
        ("--size 17x4", "at most 16"),
        ("--size big", "a size is"),
        ("--pattern bayer --binnable", "for a learned tile"),
    ],
)
def test_limits_that_cannot_be_met_are_refused_first(pictures, tmp_path, capsys, options, message):
    assert cfa("train", pictures, "--out", tmp_path / "run", *options.split()) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.parametrize("decoder", ["paper", "conv", "linear"])
@pytest.mark.parametrize("tile", ["xtrans", "cygm", "RGBWR/GBWRG/BWRGB"])
@pytest.mark.filterwarnings("ignore:this model runs on strips")
def test_every_decoder_takes_every_tile_in_any_phase(data, device, quick, decoder, tile):
    settings = Settings(tile, decoder, steps=3, batch=4, optics=Optics(full_well=1e4))
    camera = Trainer(settings, data, device=device).run()
    scene = photograph("chelsea")[:, :60, :70].to(device)
    mosaic, rows = camera.capture(scene), camera.pattern.rows
    shifted = Pattern(tuple(row[1:] + row[0] for row in rows[1:] + rows[:1]))
    assert decibels(camera.reconstruct(mosaic[:, 1:, 1:], shifted), scene[:, 1:, 1:]) > 30
