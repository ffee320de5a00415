"""Attention over the pages where they lie, on Hopper. device/attention.cuh is the kernel."""

import ctypes
import math
from functools import cache

import torch
from torch import Tensor

from monolane.fused import hopper
from monolane.fused.hopper import Kernel, address

MAX_CHUNKS = 128
# For each head size, the fastest of those tried on an H200: the last four fields of `AttentionSpec`.
BLOCKINGS = {64: (3, 128, 3, 32), 96: (2, 128, 3, 56), 128: (2, 160, 2, 56), 256: (2, 64, 2, 40)}
_NO_WINDOW = 1 << 30


class _Arguments(ctypes.Structure):
    _fields_ = hopper.fields(
        pointers="queries cache chunks pages sinks key_scales value_scales gates mask out "
        "partial_sums arrivals lane_bytes",
        integers="lanes rows chunk_count gate_stride mask_stride window partial_units",
        floats="scale",
    )


def attend(
    queries: Tensor,
    layer: Tensor,
    chunks: Tensor,
    pages: Tensor,
    window: int | None,
    sinks: Tensor | None,
    gates: Tensor | None,
    scales: tuple[Tensor, Tensor] | None = None,
    dtype: torch.dtype | None = None,
    score_scale: float | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """[token, head * head_dim] from `queries` of [token, head, head_dim]. `chunks` and `pages` are those of `Spans`.

    The sigmoid of any `gates`, whose rows need not be contiguous, multiplies the result. Padding is not written.
    Without a `score_scale`, the scores are divided by the root of the head's size.
    A `mask` is int32 [token, word], with a bit for each position that the token may see. It goes with no window.
    If `layer` has a first axis of lanes, each lane has its own run of the batch's rows.
    An FP8 layer's keys and values may have `scales` for each head. Its queries are best given in FP16, and `dtype` is
    then the model's type, in which the result is.
    """
    (tokens, heads, head_dim), (*lanes, _, kv_heads, blocks, _, _, _, _) = queries.shape, layer.shape
    lane_count = math.prod(lanes)
    assert chunks.shape[0] <= MAX_CHUNKS
    out = queries.new_empty((tokens, heads * head_dim), dtype=dtype)
    queries = queries.to(query_dtype(layer))
    key_scales, value_scales = scales or (None, None)
    partial_sums, arrivals = hopper.workspace(queries.device)
    unit_bytes = BLOCKINGS[head_dim][0] * 64 * (head_dim + 8) * 4  # see `join_splits`
    arguments = _Arguments(
        *map(address, (queries, layer, chunks, pages, sinks, key_scales, value_scales, gates, mask, out)),
        *map(address, (partial_sums, arrivals)),
        lane_bytes=layer.nbytes // lane_count,
        lanes=lane_count,
        rows=tokens // lane_count,
        chunk_count=chunks.shape[0],
        gate_stride=0 if gates is None else gates.stride(0),
        mask_stride=0 if mask is None else mask.stride(0),
        window=min(window or _NO_WINDOW, _NO_WINDOW),
        partial_units=partial_sums.nbytes // unit_bytes,
        scale=math.log2(math.e) * (score_scale or 1 / math.sqrt(head_dim)),
    )
    built = kernel(
        kv_heads, heads // kv_heads, head_dim, 16 * blocks, out.dtype, layer.dtype.itemsize == 1, mask is not None
    )
    hopper.load(built, queries.device)(hopper.sm_count(queries.device), arguments)
    return out


def query_dtype(layer: Tensor) -> torch.dtype:
    """The type in which the kernel multiplies by this layer's keys and values."""
    return torch.float16 if layer.dtype.itemsize == 1 else layer.dtype


@cache
def kernel(
    kv_heads: int,
    group: int,
    head_dim: int,
    page_tokens: int,
    dtype: torch.dtype,
    fp8: bool = False,
    masked: bool = False,
) -> Kernel:
    shape = {"kv_heads": kv_heads, "group": group, "head_dim": head_dim, "page_tokens": page_tokens}
    types = {"fp8": fp8, "bfloat16": dtype == torch.bfloat16, "masked": masked}
    blocking = dict(zip(("consumers", "keys", "stages", "producer_registers"), BLOCKINGS[head_dim], strict=True))
    spec = tuple((shape | types | blocking).items())
    return Kernel("Attention", spec, torch.float16 if fp8 else dtype, tuple({head_dim, blocking["keys"]}))
