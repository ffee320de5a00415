"""The host's side of the hip backend, on a fake runtime and a PyTorch that is told it has an MI300X."""

import ctypes
import shutil
import subprocess
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from benchmarks.other_cards import Limits, imposed
from monolane.backends import BackendOptions
from monolane.backends.choice import choose
from monolane.errors import MonolaneError
from monolane.fused import is_hopper
from monolane.kernel import hip, hiprtc
from monolane.kernel.gpu import Gpu
from monolane.kernel.run import host_zeros
from monolane.kernel.target import Target
from monolane.ranks.memory import GpuMemory

DEVICE = torch.device("cuda", 1)
STREAM = 0x7F12_3456_789A


class Argument(ctypes.Structure):
    _fields_ = (("value", ctypes.c_uint64),)


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    """The runtime, and a library that depends on it as PyTorch's does."""
    triton = find_spec("triton")
    headers = triton and Path(triton.origin).parent / "backends/amd/include"
    if not (headers and (headers / "hip/hip_runtime_api.h").exists() and shutil.which("g++")):
        pytest.skip("needs g++, and HIP's headers from Triton's wheel")
    folder, build = tmp_path_factory.mktemp("rocm"), ["g++", "-shared", "-fPIC", "-o"]
    runtime, extension = folder / "libamdhip64.so", folder / "_C.so"
    source = Path(__file__).with_name("fake_hip.cpp")
    subprocess.run([*build, runtime, "-D__HIP_PLATFORM_AMD__", "-I", headers, source], check=True)
    subprocess.run([*build, extension, "-Wl,--no-as-needed", runtime], check=True)
    return runtime, extension


@pytest.fixture
def card():
    name, architecture = "AMD Instinct MI300X", "gfx942:sramecc+:xnack-"
    return SimpleNamespace(name=name, gcnArchName=architecture, major=9, minor=4, multi_processor_count=304)


@pytest.fixture(autouse=True)
def runtime(libraries, card, monkeypatch):
    pretended = {
        "is_available": lambda: True,
        "current_device": lambda: DEVICE.index,
        "get_device_properties": lambda device: card,
        "device": lambda device: nullcontext(),
        "current_stream": lambda device: SimpleNamespace(
            cuda_stream=STREAM, record_event=lambda: SimpleNamespace(query=lambda: True)
        ),
        "synchronize": lambda: None,
    }
    for name, function in pretended.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(torch.version, "hip", "7.1.0")
    monkeypatch.setattr(torch._C, "__file__", str(libraries[1]))
    runtime = ctypes.CDLL(str(libraries[0]))
    ctypes.c_int.in_dll(runtime, "fake_cooperative").value = 1
    for cached in (hip._runtime, is_hopper):
        cached.cache_clear()
    yield runtime
    for cached in (hip._runtime, is_hopper):
        cached.cache_clear()


def test_auto_takes_hip_on_cdna3_and_otherwise_says_why_not(card, runtime):
    assert choose(BackendOptions()) == choose(BackendOptions(backend="hip")) == ("hip", None)
    with pytest.raises(MonolaneError, match=r"cuda backend cannot run: .* CUDA build, .* whose backend is hip"):
        choose(BackendOptions(backend="cuda"))
    ctypes.c_int.in_dll(runtime, "fake_cooperative").value = 0
    assert "cooperative" in choose(BackendOptions())[1]
    card.name, card.gcnArchName, card.minor = "AMD Instinct MI250X", "gfx90a:sramecc+:xnack-", 0
    name, reason = choose(BackendOptions())
    assert (name, reason[-29:]) == ("torch", "AMD Instinct MI250X is gfx90a")
    assert not is_hopper(DEVICE)
    with pytest.raises(MonolaneError, match=r"hip backend cannot run: .* gfx90a"):
        choose(BackendOptions(backend="hip"))


def test_the_plan_follows_the_card_its_partition_or_imposed_limits(card):
    info = Gpu().info
    assert info.target == Target(304, 64 << 10, "gfx942", bulk_copies=False)
    assert (info.bandwidth_bytes_per_s, info.untried) == (5.3e12, True)
    with imposed(Limits(sms=128, shared_bytes=99 << 10)):
        assert Gpu().info.target == Target(128, 64 << 10, "gfx942", bulk_copies=False)
    card.multi_processor_count = 38
    assert (Gpu().info.target.sms, Gpu().info.bandwidth_bytes_per_s) == (38, None)


def test_a_launch_has_waves_of_64_and_goes_to_pytorchs_stream(runtime, monkeypatch):
    monkeypatch.setattr(hiprtc, "binary", lambda source, architecture, progress: source.encode())
    launch = Gpu().load("\177ELF\0!", 296, None)
    assert launch(Argument(2**63 + 5))()
    launched = list((ctypes.c_uint64 * 9).in_dll(runtime, "fake_launch"))
    assert launched == [296, 1, 1, 12 * 64, 1, 1, 64 << 10, STREAM, 2**63 + 5]
    assert runtime.fake_held() == 1
    del launch
    assert runtime.fake_held() == 0
    with pytest.raises(MonolaneError, match='could not load the kernel: hipErrorInvalidValue; backend="torch"'):
        Gpu().load("no binary", 296, None)
    assert runtime.hipGetLastError() == 0


def test_host_memory_is_coherent_zeroed_and_kept_while_any_view_is(runtime):
    memory, address = host_zeros(24, DEVICE)
    view = memory.view(torch.int32).numpy()
    del memory
    view[1] = 0x01010101
    assert ctypes.string_at(address, 24) == bytes(4) + bytes([1] * 4) + bytes(16)
    assert runtime.fake_held() == 1
    del view
    assert runtime.fake_held() == 0
    with pytest.raises(MonolaneError, match="hipErrorOutOfMemory"):
        host_zeros(2**32 + 8, DEVICE)


def test_ranks_reach_shared_memory_where_the_runtime_says_and_give_all_back(runtime, monkeypatch):
    def as_tensor(given, device):
        (address, _), (size,) = (given.__cuda_array_interface__[key] for key in ("data", "shape"))
        return torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)

    monkeypatch.setattr(torch, "as_tensor", as_tensor)
    ours, theirs, host = GpuMemory(DEVICE), GpuMemory(DEVICE), torch.zeros(8)
    inbox, handle = ours.allocate(16)
    assert not inbox.any()
    assert theirs.open(handle) == inbox.data_ptr() + 1
    assert theirs.register(host) == host.data_ptr() + 2**40
    assert runtime.fake_held() == 3
    del ours, theirs
    assert runtime.fake_held() == 0
