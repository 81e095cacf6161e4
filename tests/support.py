"""What several test files share."""

import functools
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest
import torch

import cfa_ext
from cfa_ext import kernels
from cfa_ext.camera import full_scale
from cfa_ext.cli import main
from cfa_ext.decoders import PaperDecoder

# True in the run that test_cuda_on_host.py starts, where CPU tensors go to the CUDA kernels.
ON_SHIM = hasattr(kernels.cpu, "take_counts")

QUICK = {
    "DESIGN_PATCHES": 4000,
    "ANNEAL_STEPS": 12,
    "SWEEPS": 2,
    "FIT_BATCHES": 4,
    "START_BATCHES": 2,
}


@functools.cache
def photograph(name):
    return cfa_ext.read_image(files("skimage") / "data" / f"{name}.png")


def decibels(a, b):
    return -10 * (a.double().cpu() - b.double().cpu()).square().mean().log10().item()


def random_camera(pattern="GB/RG", normalise=True, offset=0.03, optics=None, **shape):
    """Untrained, but every weight matters and the output stays inside (0, 1)."""
    sensor = cfa_ext.Sensor(pattern, optics=optics)
    shape["outputs"] = sensor.optics.outputs
    decoder = PaperDecoder(
        PaperDecoder.block_for(sensor.period), offset=offset, normalise=normalise, **shape
    )
    with torch.no_grad():
        products = decoder.products.weight.normal_(std=0.01 if offset > 1e-3 else 0.002)
        products += (0.4 - products.sum(1, keepdim=True)) / products.shape[1]
        decoder.mix.weight.mul_(0.3).add_(torch.eye(decoder.mix.in_features))
        for layer in decoder.mix, decoder.conv1, decoder.conv2, decoder.conv3, decoder.gates:
            layer.bias.normal_(std=0.03)
        decoder.gates.weight.mul_(4 if normalise else 0.4)
        decoder.gates.bias.add_(0.3 if normalise else 0.02)
    return cfa_ext.Camera(sensor, decoder).eval()


def float64_reconstruction(camera, mosaic, shift=(0, 0)):
    decoder, tile = camera.decoder, camera.pattern
    weights = {name: w.cpu().double() for name, w in decoder.state_dict().items()}
    scale = full_scale(camera.sensor)
    options = decoder.offset, decoder.normalise, decoder.sizes
    return cfa_ext.reference.reconstruct(
        mosaic.cpu().double(), weights, tile.period, shift, scale, *options
    )


def cube(bands=31, side=96):
    """A photograph's colours as the weights of three broad spectra."""
    centres = torch.tensor([[0.85], [0.5], [0.15]])
    spectra = (-(((torch.linspace(0, 1, bands) - centres) / 0.2) ** 2)).exp()
    scene = photograph("astronaut")[:, 30 : 30 + side, 170 : 178 + side]
    return 0.8 * torch.einsum("cb,chw->bhw", spectra, scene)


def cfa(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code


def on_two_ranks(*arguments):
    launcher = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"
    meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    command = *launcher, *meeting, Path(__file__).with_name("quick_cfa.py"), *arguments
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout
