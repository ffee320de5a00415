"""Compiles for NVIDIA's GPUs with NVRTC, which comes as a wheel and needs neither a CUDA toolkit nor a GPU."""

import importlib
import io
import re
import threading
from types import ModuleType

from monolane.errors import MonolaneError
from monolane.kernel.cache import HEADERS, Build, cached_binary
from monolane.progress import Progress, silent

# Products and sums are fused only where the source says so, or a narrow and a wide pass could round differently.
# NVRTC 13.0 takes a generic lambda within a member function for host code, unless told otherwise.
_OPTIONS = {"std": "c++20", "fma": False, "device_as_default_execution_space": True}
_IMPORTING = threading.Lock()


def cuda_core() -> ModuleType:
    """It replaces its own names while it is imported, so a second thread could find it half done."""
    with _IMPORTING:
        return importlib.import_module("cuda.core")


def build(source: str, architecture: str) -> Build:
    from cuda.bindings import nvrtc

    core = cuda_core()
    # NVRTC has a cache of its own from 12.9 on, which would hide the assembler's report.
    no_cache = nvrtc.nvrtcVersion()[1:] >= (12, 9) or None
    options = core.ProgramOptions(
        **_OPTIONS, arch=architecture, include_path=str(HEADERS), ptxas_options=["-v"], no_cache=no_cache
    )
    log = io.StringIO()
    program = core.Program(f'#include "platform/nvidia.cuh"\n{source}', "c++", options)
    cubin = program.compile("cubin", logs=log).code

    def reported(pattern: str) -> int:
        return max(int(figure) for figure in re.findall(pattern, log.getvalue()))

    return Build(bytes(cubin), reported(r"Used (\d+) registers"), reported(r"(\d+) bytes stack frame"))


def binary(source: str, architecture: str, progress: Progress = silent) -> bytes:
    try:
        from cuda.bindings import nvrtc

        compiler = f"nvrtc {nvrtc.nvrtcVersion()[1:]} {architecture} {_OPTIONS}"
        return cached_binary(source, compiler, HEADERS, lambda: build(source, architecture).binary, progress)
    except Exception as error:  # cuda-core's errors share no narrower base
        cause = next((line for line in str(error).splitlines() if "error:" in line), str(error).partition("\n")[0])
        raise MonolaneError(f"NVRTC could not compile the kernel: {cause}") from error
