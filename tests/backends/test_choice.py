import sys
from types import SimpleNamespace

import pytest
import torch

from monolane import backends
from monolane.backends import BackendOptions, capacity, choice, open_backend
from monolane.checkpoint.folder import Checkpoint
from monolane.errors import MonolaneError
from monolane.kernel.cards import datasheet_bandwidth
from monolane.models import describe
from tests.support.checkpoints import write_checkpoint

GB = 10**9
LLAMA_8B = """{"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 131072}"""
TOKEN_BYTES = 32 * 2 * 8 * 128 * 2


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "tpu"},
        {"dtype": "int8"},
        {"dtype": "float32", "backend": "sim"},
        {"dtype": "float32", "backend": "hip"},
        {"quantization": "awq"},
        {"quantization": ["fp8"]},
        {"speculate": True},
        {"speculate": None},
        {"max_model_len": 0},
        {"max_model_len": "9"},
        {"kv_cache_gb": -1},
        {"gpu_memory_utilization": 0},
        {"gpu_memory_utilization": 90},
        {"kv_cache_gb": float("nan")},
    ],
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(MonolaneError, match=next(iter(options.values())) if len(options) > 1 else next(iter(options))):
        BackendOptions(**options)


def test_other_spellings_of_a_type_are_taken():
    assert BackendOptions(dtype="half") == BackendOptions(dtype=torch.float16) == BackendOptions(dtype="float16")


@pytest.fixture
def choose(tmp_path, monkeypatch):
    """What `open_backend` would open for FP32 files on a pretended card: its name, its type and its note."""
    checkpoint = Checkpoint.open(write_checkpoint(tmp_path, dtype=torch.float32))
    monkeypatch.setattr(backends, "Gpu", lambda: "hip" if torch.version.hip else "cuda")
    monkeypatch.setattr(backends, "Simulator", lambda: "sim")
    monkeypatch.setattr(backends, "KernelBackend", lambda name, model, source, dtype, *_: (name, dtype, None))
    monkeypatch.setattr(backends, "TorchBackend", lambda model, source, dtype, *rest: ("torch", dtype, rest[2]))
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(choice, "driver_cuda", lambda: (13, 0))

    def choose(capability, card_present=True, **options):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: capability is not None)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Some Card")
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(choice, "_has_card", lambda: card_present)
        return open_backend(checkpoint, describe(checkpoint), BackendOptions(**options))

    return choose


def test_auto_takes_the_kernel_from_ampere_on_and_otherwise_says_why_not(choose):
    for capability in ((8, 0), (8, 6), (8, 7), (8, 9), (9, 0), (10, 0), (10, 3), (12, 0), (12, 1)):
        assert choose(capability) == ("cuda", torch.bfloat16, None)
    assert choose(None, card_present=False) == ("torch", torch.float32, None)
    assert "Some Card has compute capability 7.5" in choose((7, 5))[2]
    assert "float32" in choose((9, 0), dtype="float32")[2]
    assert "PyTorch" in choose(None)[2]


@pytest.mark.parametrize("capability", [None, (7, 5)])
def test_the_cuda_backend_never_falls_back(choose, capability):
    with pytest.raises(MonolaneError, match="cuda backend cannot run"):
        choose(capability, backend="cuda")


def test_a_card_that_is_newer_than_nvrtc_gets_pytorch(choose):
    pytest.importorskip("cuda.bindings")
    name, _, reason = choose((99, 0))
    assert (name, "upgrade nvidia-cuda-nvrtc" in reason) == ("torch", True)


def test_the_hip_backend_names_the_build_that_it_needs(choose):
    with pytest.raises(MonolaneError, match=r"hip backend cannot run: .* ROCm build, .* whose backend is cuda"):
        choose((9, 0), backend="hip")


@pytest.fixture
def plan(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(LLAMA_8B)
    model = describe(Checkpoint.open(tmp_path / "config.json", random_weights=True))

    def plan(free_gb, device="cuda", **options):
        """The context, and the pool in bytes, beside 16 GB of weights."""
        monkeypatch.setattr(capacity, "free_bytes", lambda device: int(free_gb * GB))
        result = capacity.plan_capacity(model, torch.bfloat16, BackendOptions(**options), torch.device(device), 16 * GB)
        return result.max_positions, result.page_count * result.page_tokens * TOKEN_BYTES

    return plan


def test_the_default_pool_holds_four_contexts_or_what_is_free(plan):
    assert plan(140) == (131072, 4 * 131072 * TOKEN_BYTES)
    assert plan(80) == (131072, pytest.approx(62 * GB, rel=1e-3))
    assert plan(80, "cpu")[1] == pytest.approx(2 * GB, rel=1e-2)
    assert plan(80, "cpu", max_model_len=65536) == (65536, 65536 * TOKEN_BYTES)


@pytest.mark.parametrize("case", [{"free_gb": 24}, {"free_gb": 80, "kv_cache_gb": 6}])
def test_the_default_context_shrinks_to_the_pool(plan, case):
    positions, pool_bytes = plan(**case)
    assert positions * TOKEN_BYTES == pool_bytes
    assert 5.99 * GB < pool_bytes <= 6 * GB


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ({"free_gb": 12}, "does not fit in GPU memory: it needs 18.00 GB .* 12.00 GB is free$"),
        ({"free_gb": 12, "device": "cpu"}, "does not fit in host memory"),
        ({"free_gb": 24, "max_model_len": 131072}, "needs 35.18 GB .* lower max_model_len"),
        ({"free_gb": 24, "kv_cache_gb": 1e300}, "lower kv_cache_gb"),
        ({"free_gb": 80, "kv_cache_gb": 1, "max_model_len": 131072}, "kv_cache_gb=1 is too small.* 17.18 GB"),
        ({"free_gb": 80, "kv_cache_gb": 1e-6}, "too small"),
        ({"free_gb": 80, "max_model_len": 131073}, "context is 131072"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_sizes(plan, case, message):
    with pytest.raises(MonolaneError, match=message):
        plan(**case)


def test_a_model_beyond_this_machine_is_refused_before_it_loads(tmp_path):
    (tmp_path / "config.json").write_text(LLAMA_8B.replace("14336", "143360000"))
    checkpoint = Checkpoint.open(tmp_path, random_weights=True)
    with pytest.raises(MonolaneError, match=r"does not fit in .* memory"):
        open_backend(checkpoint, describe(checkpoint), BackendOptions(backend="torch"))


@pytest.mark.parametrize(
    ("name", "clock_mhz", "bus_bits", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", 2619, 5120, 3.35e12),
        ("NVIDIA H200", 3201, 6144, 4.8e12),
        ("NVIDIA H100 PCIe", 1593, 5120, 2.039e12),
        ("NVIDIA A100-SXM4-40GB", 1215, 5120, 1.555e12),
        ("NVIDIA A100-SXM4-40GB MIG 3g.20gb", 1215, 2560, 1.555e12 / 2),
        ("NVIDIA L40S", 9001, 384, 864e9),
        ("NVIDIA GeForce RTX 3090", 9751, 384, 936e9),
        ("NVIDIA GeForce RTX 4090", 10501, 384, 1008e9),
        ("NVIDIA GeForce RTX 5090", 14001, 512, 1792e9),
        ("NVIDIA GB10", 8533, 256, 273e9),
    ],
)
def test_bandwidth_is_the_datasheets(monkeypatch, name, clock_mhz, bus_bits, expected):
    card = SimpleNamespace(name=name, memory_clock_rate=1000 * clock_mhz, memory_bus_width=bus_bits)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    assert datasheet_bandwidth(torch.device("cuda")) == pytest.approx(expected, rel=1e-3)
    assert datasheet_bandwidth(torch.device("cpu")) is None
