"""The kernel on a GPU, NVIDIA's or AMD's: PyTorch calls both "cuda"."""

import math

import torch

from monolane.errors import DeviceLostError, MonolaneError
from monolane.fused import is_hopper
from monolane.kernel import abi
from monolane.kernel.cards import datasheet_bandwidth
from monolane.kernel.driver import GpuKernel, binary_for, driver_for, target_of
from monolane.kernel.machine import WAY_OUT, Ended, Launcher, MachineInfo
from monolane.memory.sizes import MAX_PREFILL_TOKENS
from monolane.progress import Progress

_TIMEOUT_NS = 10 * 10**9  # a pass takes milliseconds, but the driver may lend the GPU to another process meanwhile
_DISPLAY_RUN_S = 0.5  # a display's watchdog kills a kernel after 2 s or more. No Hopper drives one


class Gpu:
    def __init__(self) -> None:
        device = torch.device("cuda", torch.cuda.current_device())
        driver, target = driver_for(device), target_of(device)
        self.info = MachineInfo(
            name=torch.cuda.get_device_name(device),
            device=device,
            target=target,
            bandwidth_bytes_per_s=datasheet_bandwidth(device),
            timeout_ns=_TIMEOUT_NS,
            prefill_tokens=MAX_PREFILL_TOKENS,
            longest_run_s=_DISPLAY_RUN_S if not is_hopper(device) and driver.limits_kernel_time() else math.inf,
            untried=not is_hopper(device) or not str(torch.version.cuda).startswith("13."),
        )

    def load(self, source: str, blocks: int, progress: Progress) -> Launcher:
        target = self.info.target
        try:
            binary = binary_for(source, target, progress)
            kernel = GpuKernel(
                binary, self.info.device, blocks=blocks, threads=target.threads, shared_bytes=target.shared_bytes
            )
        except MonolaneError as error:
            raise MonolaneError(f"{error}; {WAY_OUT}") from error

        def launch(arguments: abi.Launch) -> Ended:
            event = kernel.launch(arguments)

            def ended() -> bool:
                try:
                    return bool(event.query())
                except RuntimeError as error:
                    cause = str(error).partition("\n")[0]
                    raise DeviceLostError(f"the kernel faulted ({cause}), and this process has lost the GPU") from error

            return ended

        return launch
