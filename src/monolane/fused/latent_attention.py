"""Attention over latent entries in their pages, on Hopper. device/latent.cuh is the kernel."""

import ctypes
import math
from functools import cache

import torch
from torch import Tensor

from monolane.fused import hopper
from monolane.fused.hopper import Kernel, address
from monolane.fused.paged_attention import MAX_CHUNKS

_TILE = 64  # a tile has so many queries, and so many keys; and a panel so many columns
_CONSUMERS = 2


class _Arguments(ctypes.Structure):
    _fields_ = hopper.fields(
        pointers="queries rotated cache chunks pages out partial_sums arrivals",
        integers="rows row_stride head_stride chunk_count partial_units",
        floats="scale",
    )


def suits(rank: int, rope_dim: int) -> bool:
    return rank % _TILE == 0 and rope_dim <= _TILE


def attend(queries: Tensor, rotated: Tensor, layer: Tensor, chunks: Tensor, pages: Tensor, scale: float) -> Tensor:
    """[head, token, rank], from `queries` of that shape and their `rotated` dimensions of [token, head, rope_dim].

    Of `rotated`, only the last axis need be contiguous. `chunks` and `pages` are those of `Spans`. Padding is not
    written.
    """
    heads, tokens, rank = queries.shape
    assert chunks.shape[0] <= MAX_CHUNKS
    out = torch.empty_like(queries)
    partial_sums, arrivals = hopper.workspace(queries.device)
    unit_bytes = _TILE * (rank + _CONSUMERS * 8) * 4  # see `join_splits`
    arguments = _Arguments(
        *map(address, (queries, rotated, layer, chunks, pages, out, partial_sums, arrivals)),
        rows=tokens,
        row_stride=rotated.stride(0),
        head_stride=rotated.stride(1),
        chunk_count=chunks.shape[0],
        partial_units=partial_sums.nbytes // unit_bytes,
        scale=math.log2(math.e) * scale,
    )
    launch = hopper.load(kernel(heads, rank, rotated.shape[2], 16 * layer.shape[2], queries.dtype), queries.device)
    launch(hopper.sm_count(queries.device), arguments)
    return out


@cache
def kernel(heads: int, rank: int, rope_dim: int, page_tokens: int, dtype: torch.dtype) -> Kernel:
    spec = {"heads": heads, "rank": rank, "rope_dim": rope_dim, "page_tokens": page_tokens, "consumers": _CONSUMERS}
    return Kernel("Latent", tuple(spec.items()), dtype, tuple({_TILE, rank // _CONSUMERS}))
