"""Several ranks, and more pictures than memory."""

import json

import pytest
import torch

from cfa_ext import Sensor, load, write_image
from cfa_ext.data import ImageSet, Stream
from cfa_ext.settings import Settings
from cfa_ext.sources import find_images
from cfa_ext.train import Trainer

from support import cfa, on_two_ranks, photograph


@pytest.mark.parametrize(
    "options",
    [("--recipe", "paper"), ("--size", "4x4"), ("--decoder", "conv", "--pattern", "bayer")],
    ids=["paper", "fast", "conv"],
)
def test_two_ranks_agree_with_one(pictures, tmp_path, quick, options):
    train = "train", pictures, "--device", "cpu", *options, "--out"
    assert cfa(*train, tmp_path / "start", "--steps", 1) == 0
    assert cfa(*train, tmp_path / "one", "--steps", 10) == 0
    said = on_two_ranks(*train, tmp_path / "two", "--steps", 10)
    assert said.count("on 2 ranks") == 1 and (tmp_path / "two/report.html").exists()
    start, one, two = (load(tmp_path / name) for name in ("start", "one", "two"))
    assert one.pattern == two.pattern
    mosaic = one.capture(photograph("chelsea")[:, :64, :64], 0.01)
    start, one, two = (c.decoder(mosaic[None] / 3).detach() for c in (start, one, two))
    assert (two - one).norm() < 0.05 * (one - start).norm()


def test_ranks_share_the_runs_of_a_study(pictures, tmp_path, quick):
    write_image(tmp_path / "test.png", photograph("chelsea")[:, :96, :96])
    study = "compare", pictures, "--test", tmp_path / "test.png", "--decoder", "linear"
    study += "--pattern", "bayer", "--pattern", "learn", "--size", "4x4", "--device", "cpu"
    study += "--noise", 0.01, "--noise", 0.02, "--seeds", 1, "--out"
    said = on_two_ranks(*study, tmp_path / "two")
    assert said.count("Training /") == 3  # the leader's share of five
    assert cfa(*study, tmp_path / "one") == 0
    one, two = (
        json.loads((tmp_path / name / "results.json").read_text()) for name in ("one", "two")
    )
    assert one["tiles"] == two["tiles"]
    medians = [[row["q50"] for row in results["scores"]] for results in (one, two)]
    assert medians[0] == pytest.approx(medians[1], abs=0.01)


def test_a_stream_shows_every_picture_and_holds_few(tmp_path):
    for level in range(12):
        write_image(tmp_path / f"{level}.png", torch.full((3, 32, 32), level / 15), "linear")
    size = 12 * 32 * 32 * 3 * 2
    stream = ImageSet.read(find_images(tmp_path), None, (8, 8), memory=size / 2 / 2**30)
    assert isinstance(stream, Stream)
    seen = set()
    for step in range(30):
        seen |= set((15 * stream.cut(Sensor(), step, 0, (16, 8, 8))[0]).round().flatten().tolist())
        shards = stream.first, *(shard.result() for shard in stream.shards.values())
        assert sum(shard.pixels.nbytes for shard in shards) <= size / 2
    assert seen == set(range(12))


def test_a_streamed_run_resumes_bit_identical(pictures, tmp_path, quick):
    def trainer(**options):
        stream = ImageSet.read(find_images(pictures), None, (24, 24), memory=1e-4)
        return Trainer(Settings("bayer", steps=8), stream, **options)

    want, stopped = trainer().run(), trainer(checkpoint=tmp_path / "saved")
    with pytest.raises(KeyboardInterrupt):
        stopped.run(lambda _, done, __: setattr(stopped, "stop", done > 0.4))
    got = trainer(checkpoint=tmp_path / "saved").run()
    torch.testing.assert_close(got.state_dict(), want.state_dict(), atol=0, rtol=0)
