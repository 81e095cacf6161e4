import cv2
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps
from torch.testing import assert_close

from cfa_ext import read_image, write_image
from cfa_ext.data import ImageSet
from cfa_ext.images import read_scene
from cfa_ext.sources import find_images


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


def test_a_picture_smaller_than_a_patch_is_named_and_skipped(tmp_path):
    write_image(tmp_path / "small.png", torch.rand(3, 23, 90))
    write_image(tmp_path / "whole.png", torch.rand(3, 24, 24))
    with pytest.warns(UserWarning, match=r"small\.png"):
        assert ImageSet.read(find_images(tmp_path), None, (24, 24)).table.tolist() == [[0, 24, 24]]
