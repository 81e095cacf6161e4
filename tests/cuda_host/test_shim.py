"""Runs only on the shim: that it finds faults, and what it measures of the kernels."""

import subprocess
import sys

import pytest
import torch

from cfa_ext import kernels, ops, reference
from cfa_ext.decoders.packing import pack

from support import float64_reconstruction, random_camera

shim = kernels.cpu
VALUES = [float(i) for i in range(256)]
# As numbered in faults.h.
FAULTS = {
    1: "missing (barrier|wait)",
    2: "missing barrier",
    3: "missing wait",
    4: "out of bounds",
    5: "misaligned",
    6: "did not all reach",
    7: "limits",
}
BANK_CONFLICT, GLOBAL_BOUNDS = 8, 9


def test_a_sound_kernel_passes(backend):
    shim.take_counts()
    assert shim.reverse_with(VALUES, 0) == [255 - (i ^ 1) for i in range(256)]
    assert shim.take_counts()["bank_conflicts"] == 0


@pytest.mark.parametrize(("fault", "message"), FAULTS.items())
def test_a_planted_fault_is_found(backend, fault, message):
    with pytest.raises(RuntimeError, match=message):
        shim.reverse_with(VALUES, fault)


def test_a_planted_bank_conflict_is_counted(backend):
    shim.take_counts()
    shim.reverse_with(VALUES, BANK_CONFLICT)
    assert shim.take_counts()["bank_conflicts"] == 16  # a store and a load in each of 8 warps


def test_a_write_past_global_memory_is_found():
    code = f"import torch, _cfa_ext_cpu as shim; shim.reverse_with([0.0] * 256, {GLOBAL_BOUNDS})"
    result = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True)
    assert result.returncode and "heap-buffer-overflow" in result.stderr


def test_the_main_loop_has_no_bank_conflicts():
    """A block runs the features once, then its positions, so two grids tell the two parts apart."""
    packed = pack("fragments", random_camera().decoder.state_dict(), 0.03)
    mosaic = torch.rand(1, 1, 16, 64)
    for index, candidate in enumerate(shim.candidates()):
        counts = []
        for blocks in 1, 2:
            shim.configure(multiprocessors=blocks, shared_bytes=candidate["shared_bytes"])
            shim.take_counts()
            ops.reconstruct(
                mosaic,
                packed,
                (2, 2),
                (0, 0),
                1,
                0.03,
                True,
                True,
                shim.candidates().index(candidate),
            )
            counts.append(shim.take_counts())
        per_position = {key: (2 * counts[0][key] - counts[1][key]) / 64 for key in counts[0]}
        assert per_position["bank_conflicts"] == 0
        assert per_position["mma"] == 441 * candidate["block_rows"] // 2 * candidate["warps"]
        if index == 0:  # the budget in docs/gpu.md
            budget = [per_position[key] for key in ("shared_passes", "copied_bytes", "barriers")]
            assert budget == [10_464, 129_024, 9]
            assert counts[1]["mma"] - counts[0]["mma"] == 22_528  # the features
    shim.configure()


def test_the_matrix_product_has_no_bank_conflicts(backend):
    x, weight = torch.rand(64, 64, requires_grad=True), (torch.rand(64, 64) / 64).requires_grad_()
    shim.take_counts()
    ops.log_linear(x, weight, 0.03).sum().backward()
    counts = shim.take_counts()
    assert counts["mma"] and not counts["bank_conflicts"]


def test_tf32_takes_a_third_of_the_products(backend):
    x, weight = torch.rand(70, 90), torch.randn(50, 90) / 90
    counts = []
    for tf32, least, most in (False, 0, 2e-6), (True, 1e-5, 2e-3):
        shim.take_counts()
        got = torch.ops.cfa_ext.dense(x, weight, None, 0.03, "exp", tf32)
        counts.append(shim.take_counts()["mma"])
        assert least <= (got - reference.log_linear(x, weight, 0.03)).abs().max() < most
    assert counts[0] == 3 * counts[1]


@pytest.mark.parametrize(("kilobytes", "warps"), [(227, 8), (163, 6), (99, 4)])
def test_the_default_candidate_fits_the_card(backend, kilobytes, warps):
    shim.configure(shared_bytes=kilobytes * 1024)
    assert shim.candidates()[0]["warps"] == warps
    assert all(c["shared_bytes"] <= kilobytes * 1024 for c in shim.candidates())


@pytest.mark.parametrize("ampere", [True, False])
def test_a_camera_on_new_and_old_cards(ampere):
    shim.configure(multiprocessors=1, shared_bytes=(99 if ampere else 64) * 1024, ampere=ampere)
    camera, mosaic = random_camera(), torch.rand(1, 1, 9, 14)
    error = (camera.reconstruct(mosaic) - float64_reconstruction(camera, mosaic)).abs().max()
    assert 1e-5 < error < 3e-3 if ampere else error < 1e-5
    shim.configure()
