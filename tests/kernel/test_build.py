"""Builds for every kind of card, which need no GPU."""

import subprocess
import sys

import pytest
import torch

from monolane.kernel import hiprtc, nvrtc
from monolane.kernel.hiprtc import library_path
from monolane.kernel.plan import Plan
from monolane.kernel.source import generate
from monolane.kernel.target import Target
from tests.support.shapes import model_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is installed on Linux only")
needs_hiprtc = pytest.mark.skipif(not library_path(), reason="no hipRTC: set ROCM_PATH to a ROCm that has it")

H200 = Target.nvidia(132, 227 << 10, (9, 0))
A100 = Target.nvidia(108, 163 << 10, (8, 0))
RTX_4090 = Target.nvidia(128, 99 << 10, (8, 9))
B200 = Target.nvidia(148, 227 << 10, (10, 0))
RTX_5090 = Target.nvidia(170, 99 << 10, (12, 0))
MI300X = Target(304, 64 << 10, "gfx942", bulk_copies=False)


def build(target, shape, dtype=torch.bfloat16, quantization=None, ranks=1, mtp=False, fp8_cache=False):
    model = model_of(shape, quantization, mtp=mtp, fp8_cache=fp8_cache)
    source = generate(Plan.of(model, dtype, target, ranks, processes=ranks))
    return (hiprtc if target.is_amd else nvrtc).build(source, target.architecture)


def local_bytes(*what, **settings):
    return build(*what, **settings).local_bytes


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ("Laneformer-2B", {"quantization": "int4"}),
        pytest.param("Llama-3.2-1B", {}, marks=pytest.mark.more_builds),
        pytest.param("Qwen3-8B", {"ranks": 8, "dtype": torch.float16}, marks=pytest.mark.more_builds),
        pytest.param("Qwen3.8-27B", {"quantization": "nvfp4"}, marks=pytest.mark.more_builds),
        pytest.param("gpt-oss-120b", {}, marks=pytest.mark.more_builds),
        pytest.param("Qwen3-Coder-Next-FP8", {}, marks=pytest.mark.more_builds),
        pytest.param("Qwen3.6-35B-A3B", {"quantization": "fp8", "mtp": True}, marks=pytest.mark.more_builds),
        pytest.param("GLM-4.7-Flash", {"mtp": True}, marks=pytest.mark.more_builds),
        pytest.param("DeepSeek-V4-Flash", {"ranks": 8}, marks=pytest.mark.more_builds),
        pytest.param("Qwen4-35B-A3B-FP8", {}, marks=pytest.mark.more_builds),
        pytest.param("Qwen3-Coder-30B-A3B-FP8", {"fp8_cache": True}, marks=pytest.mark.more_builds),
    ],
)
def test_the_kernel_builds_for_hopper_without_spills_or_lanes_that_may_part(shape, settings, tmp_path):
    """BRA.DIV leads to the slow twin of a warp-wide instruction, for when the compiler cannot tell who is there."""
    built = build(H200, shape, **settings)
    assert built.local_bytes == 0
    disassembler = pytest.importorskip("triton").knobs.nvidia.nvdisasm.path
    (tmp_path / "kernel.cubin").write_bytes(built.binary)
    code = subprocess.check_output([disassembler, "-c", tmp_path / "kernel.cubin"], text=True)
    assert (code.count("BRA.DIV"), "HMMA" in code) == (0, True)


@pytest.mark.more_builds
@pytest.mark.parametrize("target", [B200, RTX_5090], ids=lambda target: target.architecture)
def test_the_kernel_builds_for_blackwell_without_spills(target):
    assert local_bytes(target, "Llama-3.2-1B") == 0


@pytest.mark.more_builds
@pytest.mark.parametrize("target", [A100, RTX_4090], ids=lambda target: target.architecture)
def test_the_kernel_builds_for_ampere_and_ada_with_few_spills(target):
    """Registers do not change hands there, and a few counters and addresses go to the stack."""
    assert local_bytes(target, "Llama-3.2-1B") <= 16


@needs_hiprtc
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ("Llama-3.2-1B", {"dtype": torch.float16}),
        pytest.param("Qwen3-8B", {"quantization": "int4"}, marks=pytest.mark.more_builds),
        pytest.param("Qwen3-Coder-30B-A3B-FP8", {}, marks=pytest.mark.more_builds),
        pytest.param("Laneformer-2B", {}, marks=pytest.mark.more_builds),
        pytest.param("Qwen3-8B", {"fp8_cache": True}, marks=pytest.mark.more_builds),
    ],
)
def test_the_kernel_builds_for_mi300x_without_scratch(shape, settings):
    assert local_bytes(MI300X, shape, **settings) == 0


@pytest.mark.parametrize(("compiler", "target"), [(nvrtc, H200), pytest.param(hiprtc, MI300X, marks=needs_hiprtc)])
def test_an_array_that_leaves_the_registers_is_reported(compiler, target):
    source = (
        'extern "C" __global__ void f(int* p) { int a[99]; for (int i = 0; i < *p; ++i) a[p[i]] = i; *p = a[p[1]]; }'
    )
    assert compiler.build(source, target.architecture).local_bytes >= 99 * 4


IMPORT_RACE = """
import time
from concurrent.futures import ThreadPoolExecutor
from monolane.jit.nvrtc import cuda_core
list(ThreadPoolExecutor(60).map(lambda n: time.sleep(0.004 * n) or cuda_core().Program, range(60)))
"""


def test_threads_that_load_models_at_once_all_get_the_compiler():
    subprocess.run([sys.executable, "-c", IMPORT_RACE], check=True)
