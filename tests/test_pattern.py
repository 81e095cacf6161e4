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


@pytest.mark.parametrize(
    ("typed", "rows"),
    [
        ("Quad", "RRGG/RRGG/GGBB/GGBB"),
        ("nona", "RRRGGG/RRRGGG/RRRGGG/GGGBBB/GGGBBB/GGGBBB"),
        ("X-Trans", "GGRGGB/GGBGGR/BRGRBG/GGBGGR/GGRGGB/RBGBRG"),
        ("kodak-rgbw", "WBWG/BWGW/WGWR/GWRW"),
        ("RCCB", "RW/WB"),
        ("RC/CB:clear", "RW/WB"),
        ("rc/cb : Cyan", "RC/CB"),
        ("ryyb", "RY/YB"),
        ("cygm", "GM/YC"),
        ("RY/YC", "RY/YC"),
    ],
)
def test_real_sensors_tiles(typed, rows):
    tile = Pattern.parse(typed)
    assert str(tile) == rows and Pattern.parse(tile.spelled()) == tile


def test_complementary_filters_pass_two_thirds():
    scene = torch.tensor([0.1, 0.2, 0.6])[:, None, None].expand(3, 1, 3)
    torch.testing.assert_close(
        capture(Sensor("CMY"), scene, 0), torch.tensor([[[0.4, 0.35, 0.15]]])
    )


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
        ("RC/CB", "cyan or clear"),
        ("rg/cb", "cyan or clear"),
        ("RC/CC", "RW/WW for clear"),
        ("RC/CB:blue", "cannot read"),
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
