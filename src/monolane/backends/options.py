"""What a user may say about where and how a model runs."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Final, Literal, get_args

import torch

from monolane.errors import MonolaneError
from monolane.jobs import MAX_DRAFTS
from monolane.weights.formats import Kind

PerformanceMode = Literal["balanced", "interactivity", "throughput"]  # vLLM's. The first two are the same here
Quantization = Kind
Speculation = Literal["auto", "off", "lookup", "mtp"]
TableMemory = Literal["auto", "gpu", "host"]
PrefillDtype = Literal["auto", "fp8"]

DEFAULT_SPECULATION: Final[Speculation] = "auto"  # drafts never change the output, and cost little where they fail
BACKENDS = ("auto", "cuda", "hip", "torch", "sim")
DTYPES = ("auto", "bfloat16", "float16", "float32")
RANK_COUNTS = (1, 2, 4, 8)
_MAX_BATCH = 64  # requests in one step of the batched forward
_DTYPE_ALIASES = {"half": "float16", "float": "float32", "bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
# vLLM's spellings. A 16-bit cache always has the model's type.
_KV_CACHE_DTYPES = {"auto": "auto", "bfloat16": "auto", "float16": "auto", "fp8": "fp8", "fp8_e4m3": "fp8"}


@dataclass(frozen=True, kw_only=True)
class BackendOptions:
    backend: str = "auto"
    dtype: str = "auto"  # vLLM's aliases and torch's own types are taken too, and become one of `DTYPES`
    max_model_len: int | None = None  # None is the model's context, or as much of it as the pool holds
    kv_cache_gb: float | None = None  # in units of 10^9 bytes, for each rank
    kv_cache_dtype: str = "auto"  # any of vLLM's spellings that we have, which becomes "auto" or "fp8"
    gpu_memory_utilization: float | None = None  # the share of each GPU's memory that the model and its cache may take
    quantization: Quantization | None = None  # of 16-bit weights, while they load
    speculate: Speculation = DEFAULT_SPECULATION  # the kernel's; the torch backend gives the same tokens one by one
    draft_model: str | Path | None = None  # a drafter's Hub name or folder
    draft_quantization: Quantization | None = None
    draft_tokens: int | None = None  # the most drafts in one pass
    tensor_parallel_size: int = 1
    performance_mode: PerformanceMode = "balanced"
    prefill_dtype: PrefillDtype = "auto"  # of the activations that long prompts multiply by FP8 weights
    table_memory: TableMemory = "auto"  # where a model's large lookup table goes, if it has one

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
        cache_dtype = _KV_CACHE_DTYPES.get(str(self.kv_cache_dtype))
        if cache_dtype is None:
            raise MonolaneError(f"kv_cache_dtype must be auto or fp8 (which is fp8_e4m3), not {self.kv_cache_dtype!r}")
        object.__setattr__(self, "kv_cache_dtype", cache_dtype)
        for name in ("quantization", "draft_quantization"):
            if (kind := getattr(self, name)) not in (None, *(kinds := get_args(Quantization))):
                raise MonolaneError(f"{name} must be {', '.join(kinds)} or unset, not {kind!r}")
        self._check_drafts()
        if type(ranks := self.tensor_parallel_size) is not int or ranks not in RANK_COUNTS:
            raise MonolaneError(
                f"tensor_parallel_size must be one of {', '.join(map(str, RANK_COUNTS))}, not {ranks!r}"
            )
        if self.performance_mode not in (modes := get_args(PerformanceMode)):
            raise MonolaneError(f"performance_mode must be one of {', '.join(modes)}, not {self.performance_mode!r}")
        if self.prefill_dtype not in (dtypes := get_args(PrefillDtype)):
            raise MonolaneError(f"prefill_dtype must be {' or '.join(dtypes)}, not {self.prefill_dtype!r}")
        if self.table_memory not in (places := get_args(TableMemory)):
            raise MonolaneError(f"table_memory must be one of {', '.join(places)}, not {self.table_memory!r}")
        length, size = self.max_model_len, self.kv_cache_gb
        if length is not None and (type(length) is not int or length < 2):
            raise MonolaneError(f"max_model_len must be an integer of at least 2, not {length!r}")
        if size is not None and not (_is_number(size) and 0 < size < math.inf):
            raise MonolaneError(f"kv_cache_gb must be a positive number, not {size!r}")
        if (share := self.gpu_memory_utilization) is not None and not (_is_number(share) and 0 < share <= 1):
            raise MonolaneError(f"gpu_memory_utilization must be above 0 and at most 1, not {share!r}")

    def _check_drafts(self) -> None:
        if self.speculate not in (modes := get_args(Speculation)):
            raise MonolaneError(f"speculate must be one of {', '.join(modes)}, not {self.speculate!r}")
        if (count := self.draft_tokens) is not None and (type(count) is not int or count < 1):
            raise MonolaneError(f"draft_tokens must be an integer of at least 1, not {count!r}")
        if self.draft_model is None:
            if self.draft_quantization:
                raise MonolaneError("draft_quantization needs a draft_model")
        elif not (isinstance(self.draft_model, str | Path) and self.draft_model):
            raise MonolaneError(f"draft_model must be a Hub name or a folder, not {self.draft_model!r}")
        elif self.speculate != "auto":
            raise MonolaneError(f"speculate={self.speculate!r} would leave the draft_model unused: set only one")

    @property
    def max_drafts(self) -> int:
        return min(self.draft_tokens or MAX_DRAFTS, MAX_DRAFTS)

    @property
    def max_batch(self) -> int:
        return _MAX_BATCH if self.performance_mode == "throughput" else 0

    def dtype_for(self, stored: torch.dtype) -> torch.dtype:
        asked: torch.dtype = stored if self.dtype == "auto" else getattr(torch, self.dtype)
        return asked


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
