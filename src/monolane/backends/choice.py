"""Which backend runs. It is decided beforehand: a kernel that then fails is an error, not a fallback."""

import sys
from pathlib import Path

import torch

from monolane.backends.cuda_versions import driver_obstacle, nvrtc_obstacle
from monolane.backends.options import BackendOptions
from monolane.backends.pytorch import default_device
from monolane.errors import MonolaneError
from monolane.kernel.hip import Hip, amd_architecture
from monolane.ranks.devices import link_obstacle

_AMPERE = (8, 0)
_CDNA3 = "gfx942"
_BUILDS = {"cuda": "CUDA", "hip": "ROCm"}  # of PyTorch, that each backend needs


def choose(options: BackendOptions) -> tuple[str, str | None]:
    """The backend's name, and why the kernel does not run on a GPU that is present."""
    if options.backend in ("torch", "sim"):
        return options.backend, None
    native = "hip" if torch.version.hip else "cuda"
    if options.backend not in ("auto", native):
        other = f", and this is its {_BUILDS[native]} build, whose backend is {native}"
        obstacle: str | None = f"it needs PyTorch's {_BUILDS[options.backend]} build{other if _has_gpu_build() else ''}"
    else:
        obstacle = _kernel_obstacle(options)
    if obstacle is None:
        return native, None
    if options.backend != "auto":
        raise MonolaneError(f"the {options.backend} backend cannot run: {obstacle}")
    return "torch", obstacle if torch.cuda.is_available() or _has_card() else None


def _kernel_obstacle(options: BackendOptions) -> str | None:
    if not torch.cuda.is_available():
        if not _has_gpu_build():
            return f"this build of PyTorch ({torch.__version__}) has neither CUDA nor ROCm"
        if torch.version.cuda and sys.platform == "linux" and (obstacle := driver_obstacle()):
            return obstacle
        visible = "HIP_VISIBLE_DEVICES" if torch.version.hip else "CUDA_VISIBLE_DEVICES"
        return f"PyTorch finds no usable GPU (see the driver's version and {visible})"
    if sys.platform != "linux":
        return "the kernel runs on Linux only"
    if options.dtype == "float32":
        return "the kernel runs 16-bit types only, and float32 was asked for"
    device = default_device()
    card_obstacle = _amd_obstacle if torch.version.hip else _nvidia_obstacle
    return card_obstacle(device) or link_obstacle(options.tensor_parallel_size, device)


def _amd_obstacle(device: torch.device) -> str | None:
    card, architecture = torch.cuda.get_device_name(device), amd_architecture(device)
    if architecture != _CDNA3:
        return f"of AMD's GPUs the kernel runs on {_CDNA3} (MI300X) only, and the {card} is {architecture}"
    if not Hip(device).launches_cooperatively():
        return f"the kernel needs cooperative launches, which the driver does not offer on this {card}"
    return None


def _nvidia_obstacle(device: torch.device) -> str | None:
    card, (major, minor) = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
    if (major, minor) < _AMPERE:
        return f"the {card} has compute capability {major}.{minor}, and the kernel needs 8.0 or more"
    return nvrtc_obstacle(card, (major, minor))


def _has_gpu_build() -> bool:
    return bool(torch.version.cuda or torch.version.hip)


def _has_card() -> bool:
    """Asks the operating system, since a PyTorch built for the CPU sees none."""
    return any(Path("/dev").glob("nvidia[0-9]*")) or Path("/dev/kfd").exists()
