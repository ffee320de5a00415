"""What the kernel backend needs of the thing that runs the kernel: a GPU, or the simulator."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch

from monolane.kernel import abi
from monolane.kernel.target import Target
from monolane.progress import Progress

Ended = Callable[[], bool]
"""Whether a launch is over, without waiting. It raises a `MonolaneError` if the kernel faulted."""

Launcher = Callable[[abi.Launch], Ended]

UNTRIED = "compiled and simulated, not yet run on hardware"
WAY_OUT = 'backend="torch" (--backend torch) runs the model without the kernel'


@dataclass(frozen=True, kw_only=True)
class MachineInfo:
    name: str
    device: torch.device
    target: Target
    bandwidth_bytes_per_s: float | None
    timeout_ns: int  # for one pass, and so for every wait in it
    prefill_tokens: int
    longest_run_s: float = math.inf  # after which a launch ends, and the engine starts the next
    untried: bool = False  # the kernel has never run on a card of this kind, or as this CUDA compiles it


class Machine(Protocol):
    @property
    def info(self) -> MachineInfo: ...

    def load(self, source: str, blocks: int, progress: Progress) -> Launcher:
        """Compiles the kernel, or finds it in the cache. It is to run on so many SMs."""
