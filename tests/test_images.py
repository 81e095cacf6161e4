import struct
import zlib
from contextlib import nullcontext

import cv2
import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torch.testing import assert_close

from cfa_ext import read_image, write_image
from cfa_ext.data import ImageSet
from cfa_ext.images import read_scene
from cfa_ext.sources import find_images

from support import cfa

# Each pass's first row and column, and its steps.
ADAM7 = (
    (0, 0, 8, 8),
    (0, 4, 8, 8),
    (4, 0, 8, 4),
    (0, 2, 4, 4),
    (2, 0, 4, 2),
    (0, 1, 2, 2),
    (1, 0, 2, 1),
)


def png(path, samples, depth, kind, interlaced=False, palette=None, size=None):
    """Libraries write neither interlaced files nor every depth."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    passes = (
        [samples[y::down, x::across] for y, x, down, across in ADAM7] if interlaced else [samples]
    )
    bits = (row.reshape(-1, 1) >> np.arange(depth)[::-1] & 1 for part in passes for row in part)
    lines = b"".join(b"\0" + np.packbits(row).tobytes() for row in bits)
    header = struct.pack(">IIBBBBB", *(size or samples.shape[1::-1]), depth, kind, 0, 0, interlaced)
    colours = [] if palette is None else [b"PLTE" + palette.tobytes()]
    chunks = b"IHDR" + header, *colours, b"IDAT" + zlib.compress(lines), b"IEND"
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks)))
    return path


@pytest.mark.parametrize("interlaced", [False, True])
@pytest.mark.parametrize(
    ("kind", "depth"),
    [(kind, depth) for kind in (0, 3) for depth in (1, 2, 4, 8)]
    + [(0, 16)]
    + [(kind, depth) for kind in (2, 4, 6) for depth in (8, 16)],
)
def test_every_kind_of_png(tmp_path, kind, depth, interlaced):
    rng, count = np.random.default_rng(0), {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[kind]
    samples = rng.integers(2**depth, size=(9, 11, count))
    palette = rng.integers(256, size=(2**depth, 3), dtype=np.uint8) if kind == 3 else None
    path = png(tmp_path / "a.png", samples, depth, kind, interlaced, palette)
    colour = samples[..., : 3 if count > 2 else 1] / (2**depth - 1)
    want = torch.from_numpy(palette[samples[..., 0]] / 255 if kind == 3 else colour).float()
    assert_close(read_scene(path, "linear")[0], want.permute(2, 0, 1).expand(3, 9, 11))


def test_a_picture_over_the_limit_is_refused_by_its_header(tmp_path):
    png(tmp_path / "a.png", np.zeros((1, 8, 1), int), 8, 0, size=(40_000, 40_000))
    tifffile.imwrite(tmp_path / "a.tif", shape=(40_000, 40_000), dtype=np.uint8)  # a sparse file
    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.uint8, (40_000, 40_000))
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=r"over 2\^30 pixels"):
            read_image(path)


def test_sixteen_bits_stay_distinct(tmp_path):
    values = np.array([[0, 1, 256, 257, 65535]], np.uint16)
    cv2.imwrite(str(tmp_path / "a.png"), np.dstack([values, values * 0, values * 0]))
    assert (read_image(tmp_path / "a.png")[2] * 65535).round().tolist() == values.tolist()


def test_eight_bit_colour_is_srgb_and_comes_back_unchanged(tmp_path):
    levels = np.arange(256, dtype=np.uint8)[None]
    stored = np.dstack([levels, levels[:, ::-1], levels // 2])
    Image.fromarray(stored).save(tmp_path / "a.png")
    light = read_image(tmp_path / "a.png")
    assert light[0, 0, 128] == pytest.approx(0.21586, abs=1e-5)
    assert read_image(tmp_path / "a.png", "linear")[0, 0, 51] == pytest.approx(0.2)
    write_image(tmp_path / "b.png", light)
    assert (np.asarray(Image.open(tmp_path / "b.png")) == stored).all()


@pytest.mark.parametrize("suffix", [".png", ".TIF"])
@pytest.mark.parametrize(
    ("channels", "encoding", "error"), [(1, None, 1e-5), (3, "linear", 1e-5), (3, None, 5e-3)]
)
def test_round_trip(tmp_path, suffix, channels, encoding, error):
    image, path = torch.rand(channels, 3, 5), tmp_path / f"é ü{suffix}"
    write_image(path, image, encoding)
    assert_close(read_image(path), image, atol=error, rtol=0)


def test_overshoot_is_clipped(tmp_path):
    write_image(tmp_path / "a.png", torch.tensor([1.02, -0.01]).expand(3, 1, 2))
    assert np.asarray(Image.open(tmp_path / "a.png"))[0, :, 0].tolist() == [255, 0]


def test_values_on_another_scale_are_not_written(tmp_path):
    with pytest.raises(ValueError, match="255"):
        write_image(tmp_path / "a.png", torch.full((3, 2, 2), 255.0))


def test_planar_tiff(tmp_path):
    planes = np.arange(60, dtype=np.uint16).reshape(3, 4, 5) * 1000
    tifffile.imwrite(tmp_path / "a.tif", planes, photometric="rgb", planarconfig="separate")
    assert_close(read_image(tmp_path / "a.tif"), torch.from_numpy(planes / 65535).float())


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("compression", ["raw", "tiff_lzw", "tiff_adobe_deflate"])
def test_a_mosaic_in_any_tiff_is_read_as_stored(tmp_path, compression, orientation):
    values = np.arange(12, dtype=np.uint16).reshape(3, 4) * 5000
    Image.fromarray(values).save(
        tmp_path / "a.tif", compression=compression, tiffinfo={0x0112: orientation}
    )
    assert (read_image(tmp_path / "a.tif")[0] * 65535).round().tolist() == values.tolist()


def test_palette_tiff(tmp_path):
    picture = Image.fromarray(np.array([[[255, 0, 0], [0, 0, 255]]], np.uint8)).quantize(2)
    picture.save(tmp_path / "a.tif")
    assert read_image(tmp_path / "a.tif")[:, 0].tolist() == [[1, 0], [0, 0], [0, 1]]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_turns_scenes_and_never_mosaics(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    grey = np.arange(12, dtype=np.uint8).reshape(3, 4) * 20
    Image.fromarray(grey).save(tmp_path / "a.png", exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "a.png")))
    assert (
        read_scene(tmp_path / "a.png", "linear")[0][1] * 255
    ).round().tolist() == upright.tolist()
    assert (read_image(tmp_path / "a.png")[0] * 255).round().tolist() == grey.tolist()


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.jpg"])
@pytest.mark.parametrize("share", [0, 0.6])
def test_a_truncated_picture_is_named(tmp_path, name, share):
    write_image(tmp_path / name, torch.rand(3, 64, 64))
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: int(share * len(content))])
    with pytest.raises(ValueError, match=name):
        read_image(tmp_path / name)


def test_folders_and_lists(tmp_path):
    names = "a b.PNG", "é.jpg"
    for name in names:
        write_image(tmp_path / name, torch.rand(3, 4, 4))
    for stray in ".DS_Store", "README.md", "._a b.PNG":
        (tmp_path / stray).write_text("x")
    (tmp_path / "list.txt").write_bytes('\ufeffa b.PNG\r\n\r\n "é.jpg" \r\n'.encode())
    assert (
        find_images(tmp_path) == find_images(tmp_path / "list.txt") == [tmp_path / n for n in names]
    )
    (tmp_path / "list.txt").write_text("a b.PNG\nmissing.png")
    with pytest.raises(FileNotFoundError, match=r"line 2.*missing\.png"):
        find_images(tmp_path / "list.txt")


@given(
    st.sampled_from(["", "\ufeff"]),
    st.sampled_from([[], ["Pictures"], ["# taken in May"]]),
    st.sampled_from(["{}", '"{}"', "{};", " {} ", '"{}",,']),
    st.sampled_from(["\n", "\r\n", "\r\n\r\n", "\n;;\n"]),
)
def test_a_list_reads_the_same_however_it_was_saved(tmp_path, mark, title, cell, end):
    paths = [tmp_path / name for name in ("a, b.png", "é 1,5.png")]
    for path in paths:
        path.touch()
    lines = *title, *(cell.format(path.name) for path in paths)
    (tmp_path / "list.csv").write_bytes((mark + end.join(lines)).encode())
    assert find_images(tmp_path / "list.csv") == paths


def test_a_damaged_picture_is_named_before_training(tmp_path, capsys):
    write_image(tmp_path / "a.png", torch.rand(3, 32, 32))
    (tmp_path / "z.png").write_text("no")
    assert cfa("train", tmp_path, "--out", tmp_path / "run") == 1
    assert "z.png" in capsys.readouterr().err and not any((tmp_path / "run").iterdir())


def test_a_picture_smaller_than_a_patch_is_named_and_skipped(tmp_path):
    write_image(tmp_path / "small.png", torch.rand(3, 23, 90))
    write_image(tmp_path / "whole.png", torch.rand(3, 24, 24))
    with pytest.warns(UserWarning, match=r"small\.png"):
        assert ImageSet.read(find_images(tmp_path), None, (24, 24)).table.tolist() == [[0, 24, 24]]


def test_twelve_bits_in_sixteen_get_a_warning(tmp_path):
    np.save(tmp_path / "dump.npy", np.full((20, 20), 4095, np.uint16))
    with pytest.warns(UserWarning, match="reaches only 4095"):
        read_image(tmp_path / "dump.npy")


def test_channels_last_is_not_written_as_a_cube(tmp_path):
    with pytest.raises(ValueError, match="shape"):
        write_image(tmp_path / "x.tif", torch.rand(40, 50, 3))


@pytest.mark.parametrize("numbers", [(1, 2, 4, 5), (450, 500, 570, 640)])
def test_counted_bands_have_no_gap(tmp_path, numbers):
    for number in numbers:
        write_image(tmp_path / f"band{number}.png", torch.rand(1, 8, 8))
    with pytest.raises(ValueError, match="lacks band 3") if 1 in numbers else nullcontext():
        assert len(read_image(tmp_path)) == 4
