"""AMD's HIP runtime through ctypes. `driver.Cuda` says what each method is for."""

import ctypes
import weakref
from contextlib import suppress
from ctypes import byref, c_char_p, c_size_t, c_void_p
from functools import cache

import torch
from torch import Tensor

from monolane.errors import MonolaneError

# From hip_runtime_api.h.
_COOPERATIVE_LAUNCH, _SHARED_BYTES_PER_BLOCK = 10, 74
_PORTABLE_AND_MAPPED = 0x3  # for host memory, allocated or registered
_HOST_COHERENT = 0x4000_0000
_DEVICE_UNCACHED = 0x3
_LAZY_PEER_ACCESS = 0x1


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_uint8 * 64),)


class Hip:
    """Ordinary memory is coherent with the host and other GPUs only between kernels, so nothing here gives that."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def shared_bytes(self) -> int:
        return self._attribute(_SHARED_BYTES_PER_BLOCK)

    def launches_cooperatively(self) -> bool:
        return bool(self._attribute(_COOPERATIVE_LAUNCH))

    def limits_kernel_time(self) -> bool:
        return False

    def load(self, binary: bytes, shared_bytes: int) -> tuple[c_void_p, c_void_p]:
        """A block may have all of the LDS without asking."""
        module, function = c_void_p(), c_void_p()
        self._call("load the kernel", "hipModuleLoadData", byref(module), binary)
        self._call("load the kernel", "hipModuleGetFunction", byref(function), module, b"entry")
        return module, function

    def unload(self, module: c_void_p) -> None:
        self._release("hipModuleUnload", module)

    def launch(self, function: c_void_p, shape: tuple[int, ...], stream: int, arguments: int) -> None:
        launch = "hipModuleLaunchCooperativeKernel"
        self._call("launch the kernel", launch, function, *shape, c_void_p(stream), c_void_p(arguments))

    def allocate(self, size_bytes: int) -> int:
        address, purpose = c_void_p(), "allocate memory for the ranks to share"
        self._call(purpose, "hipExtMallocWithFlags", byref(address), c_size_t(size_bytes), _DEVICE_UNCACHED)
        return address.value or 0

    def free(self, address: int) -> None:
        self._release("hipFree", c_void_p(address))

    def export(self, address: int) -> bytes:
        handle = _IpcHandle()
        self._call("export memory to the other ranks", "hipIpcGetMemHandle", byref(handle), c_void_p(address))
        return bytes(handle)

    def open(self, exported: bytes) -> int:
        address, handle = c_void_p(), _IpcHandle.from_buffer_copy(exported)
        self._call("open another rank's memory", "hipIpcOpenMemHandle", byref(address), handle, _LAZY_PEER_ACCESS)
        return address.value or 0

    def close(self, address: int) -> None:
        self._release("hipIpcCloseMemHandle", c_void_p(address))

    def register(self, address: int, size_bytes: int) -> None:
        """It is fine-grained unless a flag says otherwise."""
        purpose = "pin host memory for the GPU"
        self._call(purpose, "hipHostRegister", c_void_p(address), c_size_t(size_bytes), _PORTABLE_AND_MAPPED)

    def unregister(self, address: int) -> None:
        self._release("hipHostUnregister", c_void_p(address))

    def seen_at(self, address: int) -> int:
        seen, purpose = c_void_p(), "map host memory for the GPU"
        self._call(purpose, "hipHostGetDevicePointer", byref(seen), c_void_p(address), 0)
        return seen.value or 0

    def host_zeros(self, size_bytes: int) -> Tensor:
        """Bytes that kernels reach at the host's own address. PyTorch's pinned memory leaves both to its settings."""
        address, flags = c_void_p(), _PORTABLE_AND_MAPPED | _HOST_COHERENT
        self._call("allocate host memory", "hipHostMalloc", byref(address), c_size_t(size_bytes), flags)
        buffer = (ctypes.c_uint8 * size_bytes).from_address(address.value or 0)
        weakref.finalize(buffer, self._release, "hipHostFree", address).atexit = False
        return torch.frombuffer(buffer, dtype=torch.uint8).zero_()

    def _attribute(self, which: int) -> int:
        """Which of these PyTorch passes on depends on its version."""
        value = ctypes.c_int()
        self._call("describe the GPU", "hipDeviceGetAttribute", byref(value), which, self._device.index)
        return value.value

    def _release(self, name: str, what: c_void_p) -> None:
        with suppress(MonolaneError, RuntimeError):
            self._call("release memory", name, what)

    def _call(self, purpose: str, name: str, *arguments: object) -> None:
        """A plain `int` goes as 32 bits."""
        runtime = _runtime()
        with torch.cuda.device(self._device):
            if status := getattr(runtime, name)(*arguments):
                runtime.hipGetLastError()  # clears it, or PyTorch would take it for its next launch's
                raise MonolaneError(f"the HIP runtime could not {purpose}: {runtime.hipGetErrorName(status).decode()}")


def amd_architecture(device: torch.device) -> str:
    """Without the features of "gfx942:sramecc+:xnack-". Code that names none runs with any."""
    return str(torch.cuda.get_device_properties(device).gcnArchName).partition(":")[0]


@cache
def _runtime() -> ctypes.CDLL:
    """Looked up through PyTorch's own library, a name is found in the very runtime that it loaded, wherever that is."""
    runtime = ctypes.CDLL(torch._C.__file__)
    if not hasattr(runtime, "hipGetErrorName"):
        raise MonolaneError("this build of PyTorch is not linked to the HIP runtime, libamdhip64.so")
    runtime.hipGetErrorName.restype = c_char_p
    return runtime
