import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cfa_ext import Pattern, Sensor
from cfa_ext.camera import capture

tiles = (
    st.integers(1, 6)
    .flatmap(
        lambda width: st.lists(
            st.text("RGBW", min_size=width, max_size=width), min_size=1, max_size=6
        )
    )
    .map(lambda rows: Pattern(tuple(rows)))
)


@pytest.mark.parametrize(
    "typed",
    [
        "bayer",
        "GBRG",
        "gb/rg",
        " G B / R G ",
        "GB RG",
        "G B\r\nR G\r\n",
        "GB\nRG",
        "GB/RG/",
        "Bayer",
    ],
)
def test_spellings_of_one_tile(typed):
    assert str(Pattern.parse(typed)) == "GB/RG"


def test_the_papers_tile():
    rows = Pattern.parse("chakrabarti").rows
    assert (rows[0], rows[-1], len(rows)) == ("WGWWRWWW", "WGWWWWBB", 8)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("", "cannot read"),
        ("RG/GX", "cannot read"),
        ("RG/G", "differ in length"),
        ("RGBW", "ambiguous"),
        ("0123", "cannot read"),
        ("RGB" * 6, "at most 16"),
    ],
)
def test_bad_tiles(typed, message):
    with pytest.raises(ValueError, match=message):
        Pattern.parse(typed)


@given(tiles)
def test_a_tile_survives_printing_and_the_sensor(tile):
    assert Pattern.parse(str(tile)) == tile == Sensor(tile).pattern


@given(tiles, st.integers(0, 5), st.integers(0, 5))
def test_every_shift_is_found(tile, down, right):
    def shifted(top, left):
        height, width = tile.period
        return Pattern(
            tuple((tile.rows[(top + y) % height] * 7)[left : left + width] for y in range(height))
        )

    assert shifted(*tile.shift_to(shifted(down, right))) == shifted(down, right)


def test_another_tile_is_no_shift():
    assert Pattern.parse("bayer").shift_to(Pattern.parse("RGRG/GBGB")) == (1, 0)
    with pytest.raises(ValueError, match="no shift"):
        Pattern.parse("bayer").shift_to(Pattern.parse("cfz"))


@pytest.mark.parametrize(
    ("name", "site"), [("RGGB", (0, 0)), ("GRBG", (0, 1)), ("GBRG", (1, 0)), ("BGGR", (1, 1))]
)
def test_pure_red_through_each_bayer_phase(name, site):
    red = torch.tensor([1.0, 0, 0])[:, None, None].expand(3, 5, 7)
    expected = torch.zeros(1, 5, 7)
    expected[0, site[0] :: 2, site[1] :: 2] = 1
    torch.testing.assert_close(capture(Sensor(name), red, 0), expected)
