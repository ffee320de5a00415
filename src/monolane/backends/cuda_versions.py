"""Whether NVIDIA's driver, PyTorch's build and NVRTC fit together. Within one major version of CUDA, all do."""

import ctypes

import torch

from monolane.errors import MonolaneError, one_line

Version = tuple[int, int]

_OLDEST_DRIVERS = {12: 525, 13: 580}  # for each major version of CUDA
_OLDEST_NVRTC = (12, 6)


def driver_obstacle() -> str | None:
    """Why a CUDA build of PyTorch finds no GPU, if the driver is the cause."""
    built, supported = f"this PyTorch is built for CUDA {torch.version.cuda}", driver_cuda()
    if supported is None:
        return f"{built}, which needs {_driver_for(_torch_major())}, and NVIDIA's libcuda.so.1 is not found"
    if supported[0] >= _torch_major():
        return None
    other = f", or install PyTorch's CUDA {supported[0]} build" if supported[0] in _OLDEST_DRIVERS else ""
    return (
        f"{built}, which needs {_driver_for(_torch_major())}, but the driver supports only CUDA {_dotted(supported)}: "
        f"upgrade the driver{other}"
    )


def nvrtc_obstacle(card: str, capability: Version) -> str | None:
    """Why the installed NVRTC cannot compile for this card and its driver."""
    (version, architectures), supported = _nvrtc(), driver_cuda()
    found = f"NVRTC {_dotted(version)}"
    if version < _OLDEST_NVRTC:
        return f"the kernel needs NVRTC {_dotted(_OLDEST_NVRTC)} or later, and {found} is installed"
    if supported and supported[0] < version[0]:
        return (
            f"what {found} compiles needs {_driver_for(version[0])}, but the driver supports only CUDA "
            f"{_dotted(supported)}: install monolane[cu{supported[0]}]"
        )
    if 10 * capability[0] + capability[1] not in architectures:
        return (
            f"the {card} has compute capability {_dotted(capability)}, which {found} does not know: upgrade "
            f"nvidia-cuda-nvrtc{'-cu12' if version[0] == 12 else ''}, or the PyTorch that brought it"
        )
    return None


def driver_cuda() -> Version | None:
    """The newest CUDA that the driver supports, as `nvidia-smi` shows it. It answers even where CUDA cannot start."""
    try:
        library, number = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return None
    library.cuDriverGetVersion(ctypes.byref(number))
    return number.value // 1000, number.value % 1000 // 10


def _nvrtc() -> tuple[Version, list[int]]:
    """Its version and architectures. A broken installation is no reason to run slowly, so it is an error."""
    try:
        import cuda.core  # noqa: F401 (it refuses bindings that are too old for it)
        from cuda.bindings import nvrtc

        return nvrtc.nvrtcVersion()[1:], nvrtc.nvrtcGetSupportedArchs()[1]
    except Exception as error:  # the loader's errors share no narrower base
        raise MonolaneError(
            f"the kernel's compiler cannot be loaded: install monolane[cu{_torch_major()}], which suits this "
            f"PyTorch's CUDA {torch.version.cuda} ({one_line(error)})"
        ) from error


def _torch_major() -> int:
    return int(str(torch.version.cuda).partition(".")[0])


def _driver_for(major: int) -> str:
    return f"driver {_OLDEST_DRIVERS[major]} or later" if major in _OLDEST_DRIVERS else f"a driver for CUDA {major}"


def _dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"
