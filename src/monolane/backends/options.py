"""What a user may say about where and how a model runs."""

import math
from dataclasses import dataclass
from typing import Final, Literal, get_args

import torch

from monolane.errors import MonolaneError
from monolane.weights.formats import Kind

Quantization = Kind
Speculation = Literal["off", "lookup"]

DEFAULT_SPECULATION: Final[Speculation] = "lookup"  # it never changes the output, and costs little where it fails
BACKENDS = ("auto", "cuda", "hip", "torch", "sim")
DTYPES = ("auto", "bfloat16", "float16", "float32")
RANK_COUNTS = (1, 2, 4, 8)
_DTYPE_ALIASES = {"half": "float16", "float": "float32", "bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


@dataclass(frozen=True, kw_only=True)
class BackendOptions:
    backend: str = "auto"
    dtype: str = "auto"  # vLLM's aliases and torch's own types are taken too, and become one of `DTYPES`
    max_model_len: int | None = None  # None is the model's context, or as much of it as the pool holds
    kv_cache_gb: float | None = None  # in units of 10^9 bytes, for each rank
    gpu_memory_utilization: float | None = None  # the share of each GPU's memory that the model and its cache may take
    quantization: Quantization | None = None  # of 16-bit weights, while they load
    speculate: Speculation = DEFAULT_SPECULATION  # the kernel's; the torch backend gives the same tokens one by one
    tensor_parallel_size: int = 1

    def __post_init__(self) -> None:
        if self.backend not in BACKENDS:
            raise MonolaneError(f"backend must be one of {', '.join(BACKENDS)}, not {self.backend!r}")
        dtype = str(self.dtype).removeprefix("torch.")
        dtype = _DTYPE_ALIASES.get(dtype, dtype)
        if dtype not in DTYPES:
            raise MonolaneError(f"dtype must be one of {', '.join(DTYPES)}, not {self.dtype!r}")
        object.__setattr__(self, "dtype", dtype)
        if dtype == "float32" and self.backend in ("cuda", "hip", "sim"):
            raise MonolaneError(f"the {self.backend} backend runs 16-bit types only: float32 needs the torch backend")
        if self.quantization not in (None, *(kinds := get_args(Quantization))):
            raise MonolaneError(f"quantization must be {', '.join(kinds)} or unset, not {self.quantization!r}")
        if self.speculate not in (modes := get_args(Speculation)):
            raise MonolaneError(f"speculate must be {' or '.join(modes)}, not {self.speculate!r}")
        if type(ranks := self.tensor_parallel_size) is not int or ranks not in RANK_COUNTS:
            raise MonolaneError(
                f"tensor_parallel_size must be one of {', '.join(map(str, RANK_COUNTS))}, not {ranks!r}"
            )
        length, size = self.max_model_len, self.kv_cache_gb
        if length is not None and (type(length) is not int or length < 2):
            raise MonolaneError(f"max_model_len must be an integer of at least 2, not {length!r}")
        if size is not None and not (_is_number(size) and 0 < size < math.inf):
            raise MonolaneError(f"kv_cache_gb must be a positive number, not {size!r}")
        if (share := self.gpu_memory_utilization) is not None and not (_is_number(share) and 0 < share <= 1):
            raise MonolaneError(f"gpu_memory_utilization must be above 0 and at most 1, not {share!r}")

    def dtype_for(self, stored: torch.dtype) -> torch.dtype:
        asked: torch.dtype = stored if self.dtype == "auto" else getattr(torch, self.dtype)
        return asked


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
