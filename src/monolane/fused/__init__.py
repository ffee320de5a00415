"""Prefill's GPU kernels. Each does in one launch what takes PyTorch several, and its caller keeps the PyTorch twin.

Most are in Triton and serve any GPU. The products and attention are in CUDA, and only for Hopper.
No length or position is specialised on and nothing is tuned, so what `Network.warm` compiles serves every prompt.
Unless a function says otherwise, every tensor is contiguous and on the current device.
"""

import warnings
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from monolane.errors import MonolaneError

if TYPE_CHECKING:  # they import Triton, so at run time they appear only once `takes` has said yes
    from monolane.fused import (
        chosen_keys,
        compressor,
        deltanet,
        entry_lists,
        experts,
        gated_streams,
        indexer,
        latent,
        pages,
        routing,
        rows,
        streams,
        tiles,
    )

__all__ = [
    "chosen_keys",
    "compressor",
    "deltanet",
    "entry_lists",
    "experts",
    "gated_streams",
    "indexer",
    "is_hopper",
    "latent",
    "pages",
    "routing",
    "rows",
    "streams",
    "takes",
    "takes_in_place",
    "tiles",
]
TRITON_MODULES = (
    "chosen_keys",
    "compressor",
    "deltanet",
    "entry_lists",
    "experts",
    "gated_streams",
    "indexer",
    "latent",
    "pages",
    "routing",
    "rows",
    "streams",
    "tiles",
)


def takes(x: Tensor) -> bool:
    """Whether the Triton kernels serve this tensor's device and type."""
    return x.is_cuda and _works(x.device, x.dtype)


def takes_in_place(x: Tensor) -> bool:
    """Whether the CUDA kernels do too, which read weights and pages where they lie."""
    return takes(x) and is_hopper(x.device) and _compiles()


@cache
def _compiles() -> bool:
    from monolane.fused import hopper

    try:
        hopper.COMPILER.binary('extern "C" __global__ void entry() {}', hopper.ARCHITECTURE)
    except MonolaneError as error:  # the torch backend runs without NVRTC
        warnings.warn(f"prefill will be slower: {error}", stacklevel=1)
        return False
    return True


@cache
def is_hopper(device: torch.device) -> bool:
    """ROCm's PyTorch gives AMD's cards a capability too: 9.0 to an MI250, and 9.4 to an MI300X."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) == (9, 0)


@cache
def _works(device: torch.device, dtype: torch.dtype) -> bool:
    if dtype.itemsize != 2:
        return False
    try:
        for name in TRITON_MODULES:
            import_module(f"{__name__}.{name}")
        rows.gate(torch.zeros((1, 32), dtype=dtype, device=device), 8)
    except Exception as error:  # no Triton, no C compiler for its launcher, or a GPU that it does not know
        warnings.warn(f"prefill will be slower, because Triton does not work here: {error!r}", stacklevel=1)
        return False
    return True
