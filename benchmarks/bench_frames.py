"""Whole frames: `Camera.reconstruct` against the best that plain PyTorch does."""

import functools
import re
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch._inductor import config as inductor

import cfa_ext
from cfa_ext import kernels, reference
from cfa_ext.decoders.base import Framing

from harness import Bench, decibels, twins

FLOP_PER_PIXEL = 2 * (4608 * (576 + 72 + 128) + 128 * (64 + 512 + 512)) / 64
HEADLINE = 1, 1359, 2041


def name(shape: tuple[int, int, int]) -> str:
    batch, height, width = shape
    return f"{batch} x " * (batch > 1) + f"{width}x{height} ({batch * height * width / 1e6:.3g} MP)"


def plain_pytorch(b: Bench, camera: cfa_ext.Camera) -> dict[str, Callable[[Tensor], Tensor]]:
    """The twin as convolutions, on pieces of the size that timed best for each."""
    torch.backends.cudnn.allow_tf32 = False  # as in_pieces sets it, through the newer switch
    inductor.freezing = True  # lets the compiler pack the weights once
    decoder, gpu = camera.decoder, b.device.type == "cuda"

    def rival(dtype: torch.dtype, blocks: int, compiled: bool) -> Callable[[Tensor], Tensor]:
        weights = {
            key: torch.nn.Parameter(w.to(dtype), False) for key, w in decoder.state_dict().items()
        }

        def decode(s: Tensor) -> Tensor:
            return reference.decode(s.to(dtype), weights, decoder.offset, decoder.normalise).float()

        function = b.compile(decode) if compiled else decode
        return lambda mosaic: decoder.in_pieces(
            function, mosaic, Framing((8, 8), (0, 0), 1.0), blocks
        )

    if gpu:
        return {"compiled fp16": rival(torch.float16, 2**18, True)}
    rivals = {
        "strips": rival(torch.float32, 256, False),
        "compiled": rival(torch.float32, 1024, True),
    }
    if short := kernels.short_float(b.device):  # emulated, it is slower than float32
        rivals["compiled bf16"] = rival(short, 1024, True)
    return rivals


@torch.no_grad()
def frames(b: Bench) -> None:
    camera, gpu = b.camera(), b.device.type == "cuda"
    shapes = [HEADLINE, (1, 499, 501), (64, 128, 128)] + [(1, 3000, 4000)] * gpu
    shapes = [(1, 40, 50)] if b.quick else [*shapes, (1, 6143, 8191) if gpu else (1, 4001, 6003)]
    for shape in shapes:
        torch.compiler.reset()
        mosaic = b.mosaic(camera, *shape)
        rivals = plain_pytorch(b, camera)
        if not gpu and mosaic.numel() > 1e7:
            del rivals["strips"]  # the slowest, and it takes a minute
        calls = {key: b.graphed(functools.partial(rival, mosaic)) for key, rival in rivals.items()}
        ours = functools.partial(camera.reconstruct, mosaic)
        b.versus(f"reconstruct {name(shape)}", ours, calls)
        if gpu:
            b.report("  ours as a graph, like the rival", ms=b.times({"": b.graphed(ours)})[""])
        if shape == shapes[0]:
            exact = camera.reconstruct(mosaic, precision="exact")
            corner = mosaic[..., :200, :200]
            weights = {key: w.double() for key, w in camera.decoder.state_dict().items()}
            twin = reference.reconstruct(
                corner.double(), weights, (8, 8), (0, 0), 1, camera.decoder.offset, True
            )
            assert decibels(camera.reconstruct(corner, precision="exact"), twin) > 100
            distances = {
                f"{key} dB": decibels(call(), exact)
                for key, call in {"ours": ours, **calls}.items()
            }
            b.report("  distance from the exact result", **distances)
            assert distances["ours dB"] >= 70
        del calls, ours

    mosaic = b.mosaic(camera, *shapes[0])
    for precision in "fast", "exact":
        ms = b.times({"": functools.partial(camera.reconstruct, mosaic, precision=precision)})[""]
        b.report(
            f"reconstruct {name(shapes[0])}, {precision}",
            ms=ms,
            **{"GFLOP/s": 1e-6 * FLOP_PER_PIXEL * mosaic.numel() / ms},
        )


@torch.no_grad()
def conv(b: Bench) -> None:
    """The conv decoder against its own `forward`, compiled, and against the paper's decoder."""
    camera, paper = cfa_ext.load("bayer-clean", b.device), cfa_ext.load("learned", b.device)
    decoder, inductor.freezing = camera.decoder, True
    short = torch.float16 if b.device.type == "cuda" else kernels.short_float(b.device)
    for shape in [(1, 40, 50)] if b.quick else [HEADLINE, (1, 499, 501), (1, 4001, 6003)]:
        torch.compiler.reset()
        mosaic, framing = b.mosaic(camera, *shape), Framing((2, 2), (0, 0), 1 / 3)
        rivals = {
            f"compiled {str(dtype).removeprefix('torch.')}": functools.partial(
                twins()(decoder.in_pieces),
                b.compile(functools.partial(decoder, dtype=dtype)),
                mosaic,
                framing,
            )
            for dtype in filter(None, (torch.float32, short))
        }
        ours = functools.partial(camera.reconstruct, mosaic)
        exact = functools.partial(ours, precision="exact")
        others = {"exact": exact, "paper decoder": functools.partial(paper.reconstruct, mosaic)}
        b.versus(f"conv {name(shape)}", ours, rivals | others)
        if mosaic.numel() < 1e6:
            calls = {"ours": ours, **rivals}
            distances = {f"{key} dB": decibels(call(), exact()) for key, call in calls.items()}
            b.report("  distance from the exact result", **distances)


def variants(b: Bench) -> None:
    """Each compiled shape on a GPU; each instruction set and thread count on a CPU."""
    camera = b.camera()
    mosaic = b.mosaic(camera, *((1, 40, 50) if b.quick else HEADLINE))

    def timed(frame: Tensor = mosaic, precision: str = "fast") -> float:
        return b.times({"": b.graphed(lambda: camera.reconstruct(frame, precision=precision))})[""]

    if b.device.type == "cuda":
        small, want = b.mosaic(camera, 1, 499, 501), camera.reconstruct(mosaic)
        for index, candidate in enumerate(kernels.cuda.candidates()):
            camera.decoder.candidate = index
            assert decibels(camera.reconstruct(mosaic), want) > 100
            b.report(
                f"candidate {index}",
                **{"2.8 MP ms": timed(), "0.25 MP ms": timed(small)},
                **candidate,
            )
        return
    threads = torch.get_num_threads()
    by_count = {}
    for count in sorted({1, min(2, threads), threads}):
        torch.set_num_threads(count)
        by_count[count] = timed()
        b.report(f"{count} threads", ms=by_count[count], speedup=by_count[1] / by_count[count])
    for isa in kernels.cpu.instruction_sets()[1:]:
        kernels.cpu.use_instruction_set(isa)
        b.report(isa, **{"fast ms": timed(), "exact ms": timed(precision="exact")})


def memory(b: Bench) -> None:
    """The peak beyond input, output and weights, and the pixel rate, as frames grow."""
    camera = b.camera()
    for shape in [(1, 40, 50)] if b.quick else [HEADLINE, (1, 10_000, 10_000)]:
        mosaic = b.mosaic(camera, *shape)
        camera.reconstruct(mosaic[..., :64, :64])
        with Peak(b.device) as peak:
            ms = b.time(functools.partial(camera.reconstruct, mosaic))
        extra = (peak.bytes - 3 * mosaic.nbytes) / 1e6
        b.report(
            f"memory {name(shape)}",
            **{"extra MB": max(extra, 0.0), "ms per MP": 1e6 * ms / mosaic.numel()},
        )


class Peak:
    def __init__(self, device: torch.device) -> None:
        self.gpu = device.type == "cuda"

    def __enter__(self) -> "Peak":
        if self.gpu:
            torch.cuda.reset_peak_memory_stats()
        else:
            Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        self.before = self._mark()
        return self

    def __exit__(self, *_: object) -> None:
        self.bytes = self._mark() - self.before

    def _mark(self) -> int:
        if self.gpu:
            return torch.cuda.max_memory_allocated()
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
