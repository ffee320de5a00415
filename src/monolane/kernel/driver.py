"""Loading and launching a compiled kernel on PyTorch's context and stream, and what else PyTorch has no call for."""

import ctypes
import weakref
from contextlib import suppress
from typing import Any

import torch

from monolane.errors import MonolaneError
from monolane.kernel import hiprtc, nvrtc
from monolane.kernel.hip import Hip, amd_architecture
from monolane.kernel.target import Target
from monolane.progress import Progress, silent


def driver_for(device: torch.device) -> "Cuda | Hip":
    return Hip(device) if torch.version.hip else Cuda(device)


def target_of(device: torch.device) -> Target:
    """A slice or a partition of a card is a device of its own, with fewer SMs."""
    card, shared_bytes = torch.cuda.get_device_properties(device), driver_for(device).shared_bytes()
    if torch.version.hip:
        return Target(card.multi_processor_count, shared_bytes, amd_architecture(device), bulk_copies=False)
    return Target.nvidia(card.multi_processor_count, shared_bytes, (card.major, card.minor))


def binary_for(source: str, target: Target, progress: Progress = silent) -> bytes:
    return (hiprtc.binary if target.is_amd else nvrtc.binary)(source, target.architecture, progress)


class GpuKernel:
    """The function `entry` of a binary. It takes one struct."""

    def __init__(
        self, binary: bytes, device: torch.device, *, blocks: int, threads: int, shared_bytes: int = 0
    ) -> None:
        self._driver = driver_for(device)
        self._device = device
        self._shape = (blocks, 1, 1, threads, 1, 1, shared_bytes)
        self._binary = binary  # HIP makes no copy
        self._function: Any
        module, self._function = self._driver.load(binary, shared_bytes)
        weakref.finalize(self, self._driver.unload, module).atexit = False

    def launch(self, argument: ctypes.Structure) -> torch.cuda.Event:
        """Returns an event that follows the kernel."""
        arguments = (ctypes.c_void_p * 1)(ctypes.addressof(argument))
        stream = torch.cuda.current_stream(self._device)
        self._driver.launch(self._function, self._shape, stream.cuda_stream, ctypes.addressof(arguments))
        event: torch.cuda.Event = stream.record_event()
        return event


class Cuda:
    """NVIDIA's driver, for one GPU and from any thread. `Hip` has the same methods.

    Those that give a resource back never raise: after a fault every call fails, and exit frees all.
    """

    def __init__(self, device: torch.device) -> None:
        from cuda.bindings import driver

        self._api = driver
        self._device = device
        self._card: Any = torch.cuda.get_device_properties(device)
        with torch.cuda.device(device):
            torch.cuda.synchronize()  # makes the context current on this thread
            self._context = _checked("find the context", driver.cuCtxGetCurrent())

    def shared_bytes(self) -> int:
        """The most that a block can have."""
        return int(self._card.shared_memory_per_block_optin)

    def limits_kernel_time(self) -> bool:
        """Whether it kills a kernel that runs for seconds, as it does where the GPU drives a display."""
        which = self._api.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT
        card = self._call("describe the GPU", "cuDeviceGet", self._device.index)
        return bool(self._call("describe the GPU", "cuDeviceGetAttribute", which, card))

    def load(self, binary: bytes, shared_bytes: int) -> tuple[Any, Any]:
        """The module, and its function `entry`."""
        module = self._call("load the kernel", "cuModuleLoadData", binary)
        function = self._call("load the kernel", "cuModuleGetFunction", module, b"entry")
        limit = self._api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._call("give the kernel its shared memory", "cuFuncSetAttribute", function, limit, shared_bytes)
        return module, function

    def unload(self, module: Any) -> None:
        self._release("cuModuleUnload", module)

    def launch(self, function: Any, shape: tuple[int, ...], stream: int, arguments: int) -> None:
        """Cooperatively: all blocks run at once, or none. `shape` is the grid, the block, and the shared bytes."""
        self._call("launch the kernel", "cuLaunchCooperativeKernel", function, *shape, stream, arguments)

    def allocate(self, size_bytes: int) -> int:
        """Memory in which a running kernel sees what other GPUs store."""
        return int(self._call("allocate memory for the ranks to share", "cuMemAlloc", size_bytes))

    def free(self, address: int) -> None:
        self._release("cuMemFree", address)

    def export(self, address: int) -> bytes:
        """A handle to a whole allocation, which another process can open."""
        handle = self._call("export memory to the other ranks", "cuIpcGetMemHandle", address)
        return ctypes.string_at(handle.getPtr(), self._api.CU_IPC_HANDLE_SIZE)

    def open(self, exported: bytes) -> int:
        handle = self._api.CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), exported, self._api.CU_IPC_HANDLE_SIZE)
        flags = int(self._api.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        return int(self._call("open another rank's memory", "cuIpcOpenMemHandle", handle, flags))

    def close(self, address: int) -> None:
        self._release("cuIpcCloseMemHandle", address)

    def register(self, address: int, size_bytes: int) -> None:
        """Lets a running kernel see what the host stores in this memory of its own."""
        flags = self._api.CU_MEMHOSTREGISTER_PORTABLE | self._api.CU_MEMHOSTREGISTER_DEVICEMAP
        self._call("pin host memory for the GPU", "cuMemHostRegister", address, size_bytes, flags)

    def unregister(self, address: int) -> None:
        self._release("cuMemHostUnregister", address)

    def seen_at(self, address: int) -> int:
        """Where kernels reach registered memory."""
        return int(self._call("map host memory for the GPU", "cuMemHostGetDevicePointer", address, 0))

    def _release(self, name: str, what: object) -> None:
        with suppress(MonolaneError):
            self._call("release memory", name, what)

    def _call(self, purpose: str, name: str, *arguments: object) -> Any:
        _checked(purpose, self._api.cuCtxPushCurrent(self._context))
        try:
            return _checked(purpose, getattr(self._api, name)(*arguments))
        finally:
            self._api.cuCtxPopCurrent()


def _checked(purpose: str, result: tuple[Any, ...]) -> Any:
    """A call gives its status, and then at most one value."""
    if result[0] != 0:
        raise MonolaneError(f"the CUDA driver could not {purpose}: {result[0].name}")
    return result[-1]
