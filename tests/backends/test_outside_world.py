"""Drivers, compilers and links between GPUs that the kernel cannot use, all of them pretended."""

import ctypes
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from packaging.requirements import Requirement

from monolane.backends import BackendOptions, choice
from monolane.errors import MonolaneError

driver = pytest.importorskip("cuda.bindings.driver")
nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
pytest.importorskip("cuda.core")


@pytest.fixture
def choose(monkeypatch):
    """What is chosen on a machine with two Hoppers. `supported` is the driver's CUDA, as its library gives it."""

    def choose(built="13.0", supported=13000, compiler=(13, 0), peer=True, atomics=1, **options):
        def tell_version(pointer):
            pointer._obj.value = supported

        def load(name):
            if supported is None:
                raise OSError(name)
            return SimpleNamespace(cuDriverGetVersion=tell_version)

        def describe_link(which, one, other):
            return 0, atomics if "NATIVE_ATOMIC" in which.name and one == 1 else 1

        monkeypatch.setattr(ctypes, "CDLL", load)
        monkeypatch.setattr(sys, "platform", "linux")
        monkeypatch.setattr(choice, "_has_card", lambda: True)
        monkeypatch.setattr(torch.version, "cuda", built)
        monkeypatch.setattr(torch.version, "hip", None)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: (supported or 0) // 1000 >= int(built[:2]))
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "H100")
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
        monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda one, other: peer)
        monkeypatch.setattr(driver, "cuDeviceGetP2PAttribute", describe_link)
        monkeypatch.setattr(nvrtc, "nvrtcVersion", lambda: (0, *compiler))
        monkeypatch.setattr(nvrtc, "nvrtcGetSupportedArchs", lambda: (0, [80, 90]))
        return choice.choose(BackendOptions(**options))

    return choose


@pytest.mark.parametrize(
    "machine",
    [
        {"built": "12.8", "supported": 12020, "compiler": (12, 8)},
        {"built": "12.6", "supported": 13010, "compiler": (12, 6)},
        {"tensor_parallel_size": 2},
        {"peer": False},
    ],
)
def test_the_kernel_runs_where_the_versions_and_links_suit_it(choose, machine):
    assert choose(**machine) == ("cuda", None)


@pytest.mark.parametrize(
    ("machine", "cause"),
    [
        ({"supported": 12040}, "CUDA 13.0, which needs driver 580 .* only CUDA 12.4: .* PyTorch's CUDA 12 build"),
        ({"built": "12.6", "supported": 11080}, "needs driver 525 .* only CUDA 11.8: upgrade the driver$"),
        ({"supported": None}, "needs driver 580 .* libcuda.so.1 is not found"),
        ({"built": "12.8", "supported": 12080}, r"NVRTC 13.0 compiles needs driver 580 .* 12.8: .*monolane\[cu12\]"),
        ({"compiler": (12, 4)}, "needs NVRTC 12.6 or later, and NVRTC 12.4 is installed"),
        ({"tensor_parallel_size": 2, "peer": False}, "peer access, but GPU 0 cannot reach the memory of GPU 1"),
        ({"tensor_parallel_size": 2, "atomics": 0}, "native atomics .* from GPU 1 to GPU 0 has none"),
    ],
)
def test_where_the_kernel_cannot_run_the_cause_is_named_and_pytorch_still_does(choose, machine, cause):
    with pytest.raises(MonolaneError, match=cause) as refusal:
        choose(**machine, backend="cuda")
    name, note = choose(**machine)
    assert (name, f"the cuda backend cannot run: {note}") == ("torch", str(refusal.value))
    assert choose(**machine, backend="torch") == ("torch", None)


def test_a_missing_compiler_is_an_error_that_names_the_extra_for_this_pytorch(choose, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.core", None)
    with pytest.raises(MonolaneError, match=r"install monolane\[cu12\]"):
        choose(built="12.8")


def test_only_an_extra_asks_for_one_version_of_cuda():
    """A requirement of CUDA 13 would make pip replace a PyTorch that is built for 12."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]

    def asked(lines):
        return {(each.name, *each.extras) for each in map(Requirement, lines) if each.name.startswith(("cuda", "nvi"))}

    assert asked(project["dependencies"]) == {("cuda-core",)}
    assert all(asked(project["optional-dependencies"][name]) == {("cuda-core", name)} for name in ("cu12", "cu13"))
