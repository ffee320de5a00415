"""The loop that only reads, on cards with bulk copies and without."""

import sys
from dataclasses import replace

import pytest
import torch

from monolane.bench import baseline
from monolane.kernel import hiprtc, nvrtc
from monolane.kernel.cards import datasheet_bandwidth

NEEDS_NVRTC = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is installed on Linux only")
NEEDS_HIPRTC = pytest.mark.skipif(not hiprtc.library_path(), reason="no hipRTC in PyTorch or ROCM_PATH")
LOADED_REGISTERS = 16


@pytest.mark.parametrize(
    ("compiler", "architecture"),
    [pytest.param(nvrtc, "sm_80", marks=NEEDS_NVRTC), pytest.param(hiprtc, "gfx942", marks=NEEDS_HIPRTC)],
)
def test_the_compiler_keeps_the_plain_loops_loads(compiler, architecture):
    build = compiler.build('#include "read_loop_plain.cuh"', architecture)
    assert build.registers > LOADED_REGISTERS
    assert build.local_bytes == 0


@pytest.mark.gpu
@pytest.mark.parametrize("plain", [False, True])
def test_it_reads_at_most_of_the_datasheets_rate(monkeypatch, plain):
    device = torch.device("cuda", torch.cuda.current_device())
    if plain:
        target = replace(baseline.target_of(device), bulk_copies=False)
        monkeypatch.setattr(baseline, "target_of", lambda device: target)
    assert 0.5 < baseline.read_bytes_per_s(device) / datasheet_bandwidth(device) < 1
