"""Which device each rank gets, and whether the kernel can use the links between them."""

import sys
from collections.abc import Sequence
from itertools import permutations

import torch

from monolane.errors import MonolaneError


def require_support() -> None:
    if sys.platform != "linux" or not torch.distributed.is_available():
        raise MonolaneError("tensor parallelism needs Linux, and a build of PyTorch with torch.distributed")


def devices_for(ranks: int, first: torch.device) -> Sequence[torch.device]:
    """The leader's device and those after it. It creates no CUDA context, which would take memory on each."""
    require_support()
    if first.type == "cpu":
        return [first] * ranks
    asked, visible = f"tensor_parallel_size={ranks}", torch.cuda.device_count()
    if visible < ranks:
        raise MonolaneError(f"{asked} needs {ranks} GPUs, but PyTorch sees {visible}")
    indices = _indices(ranks, first)
    names = {index: torch.cuda.get_device_name(index) for index in indices}
    if len(set(names.values())) > 1:
        cards = ", ".join(f"GPU {index} is {name}" for index, name in names.items())
        raise MonolaneError(f"{asked} needs GPUs of one kind, but {cards}; choose with CUDA_VISIBLE_DEVICES")
    return [torch.device("cuda", index) for index in indices]


def link_obstacle(ranks: int, first: torch.device) -> str | None:
    """Why the kernel cannot pass values between these GPUs. The torch backend needs no link, since NCCL does not."""
    if ranks == 1 or torch.cuda.device_count() < ranks:  # `devices_for` refuses too few
        return None
    for one, other in permutations(_indices(ranks, first), 2):
        if not torch.cuda.can_device_access_peer(one, other):
            tool = "amd-smi topology" if torch.version.hip else "nvidia-smi topo -p2p w"
            return f"the kernel needs peer access, but GPU {one} cannot reach the memory of GPU {other} (see `{tool}`)"
        if not torch.version.hip and not _has_native_atomics(one, other):
            return (
                f"the kernel needs native atomics between GPUs, as NVLink has, but the link from GPU {one} to GPU "
                f"{other} has none (see `nvidia-smi topo -p2p a`)"
            )
    return None


def _indices(ranks: int, first: torch.device) -> list[int]:
    return [(first.index + rank) % torch.cuda.device_count() for rank in range(ranks)]


def _has_native_atomics(one: int, other: int) -> bool:
    """Without them CUDA does not promise that a word which another GPU stores is read whole, tag and value together."""
    from cuda.bindings import driver

    which = driver.CUdevice_P2PAttribute.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
    status, supported = driver.cuDeviceGetP2PAttribute(which, one, other)
    if status != 0:
        raise MonolaneError(f"the CUDA driver could not describe the link from GPU {one} to GPU {other}: {status.name}")
    return bool(supported)
