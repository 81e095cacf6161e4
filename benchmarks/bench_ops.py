"""The hardware's ceilings, and each differentiable op against its twin."""

import torch

from cfa_ext import kernels, ops, reference

from harness import Bench


def ceilings(b: Bench) -> None:
    gpu = b.device.type == "cuda"
    b.report("machine", **kernels.describe())
    b.report("copy", **{"GB/s": copy_rate(b)})
    side = 256 if b.quick else 8192 if gpu else 2304
    x = torch.randn(side, side, device=b.device)
    short = x.half() if gpu else x.bfloat16()
    image = x.view(1, side // 16, 16, side).permute(0, 3, 1, 2)  # channels last
    calls = {"float32": lambda: x @ x, str(short.dtype)[6:]: lambda: short @ short}
    if not gpu:  # torch's BLAS may not be the fastest float32 product at hand
        calls["float32 as a convolution"] = lambda: torch.conv2d(image, x[:, :, None, None])
        calls["float32, our dense op"] = lambda: ops.dense(x, x)
    for name, ms in b.times(calls).items():
        b.report(f"matrix product, {name}", **{"GFLOP/s": 2e-6 * side**3 / ms})


def copy_rate(b: Bench) -> float:
    source = torch.rand(2**16 if b.quick else 2**26, device=b.device)
    target = torch.empty_like(source)
    return 2e-6 * source.nbytes / b.times({"copy": lambda: target.copy_(source)})["copy"]


def differentiable(b: Bench) -> None:
    gpu = b.device.type == "cuda"

    def rand(*shape: int) -> torch.Tensor:
        return torch.rand(shape, device=b.device)

    def compare(name: str, size: str, tensors: list[torch.Tensor], option: object) -> float:
        tensors = [t.requires_grad_() for t in tensors]
        grad = torch.randn_like(getattr(ops, name)(*tensors, option))

        def both_ways(function):
            def call():
                out = function(*tensors, option)
                return out, *torch.autograd.grad(out, tensors, grad)

            return call

        torch.compiler.reset()
        ours, twin = both_ways(getattr(ops, name)), getattr(reference, name)
        for got, want in zip(ours(), both_ways(twin)(), strict=True):
            error = ((got - want).norm() / want.norm()).item()
            assert error < 1e-4, f"{name} is {error} from its twin"
        rivals = {"eager": both_ways(twin), "compiled": both_ways(b.compile(twin))}
        return b.versus(f"{name} {size}, both ways", ours, rivals)

    large = (1, 4, 64, 64) if b.quick else (4, 4, 3000, 4000) if gpu else (1, 4, 3000, 4000)
    for shape in (128, 4, 24, 24), large:
        x = rand(*shape)
        ms = compare("mosaic_sample", "x".join(map(str, shape)), [x, rand(4, 8, 8)], 3.0)
    # Forward reads x and writes s; backward reads x and s's gradient, and writes x's.
    rate = 1e-6 * x.nbytes * (3 + 2 / 4) / ms
    b.report("mosaic_sample, large", **{"GB/s": rate, "share of copy": rate / copy_rate(b)})
    del x
    for batch in (8,) if b.quick else (128, 4096, 42_000) if gpu else (128, 4096):
        compare(
            "log_linear", f"batch {batch}", [rand(batch, 576), (rand(4608, 576) - 0.5) / 50], 0.03
        )
    for batch in (8,) if b.quick else (128, 4096):
        compare("gate_sum", f"batch {batch}", [rand(batch, 192, 24), rand(batch, 192, 24)], True)
