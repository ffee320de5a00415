"""Causal attention over a long past. PyTorch's flash kernel predates Hopper and uses a third of its tensor cores."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from monolane.fused import is_hopper

# (queries, keys) in a block, warps, and stages of the pipeline, for each head size that gains by this kernel.
_BLOCKS = {64: (64, 128, 4, 3), 128: (128, 128, 8, 3)}
_MIN_QUERIES = 320  # fewer fill too few SMs, and the flash kernel then does better by splitting the keys


def suits(q: Tensor) -> bool:
    """The blocks are sized for Hopper's shared memory, and only there was the gain measured."""
    return q.shape[3] in _BLOCKS and q.shape[1] >= _MIN_QUERIES and is_hopper(q.device)


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """All are [1, positions, heads, head_dim], and the queries are the last of the keys' positions."""
    _, queries, heads, head_dim = q.shape
    _, keys, kv_heads, _ = k.shape
    rows, columns, warps, stages = _BLOCKS[head_dim]
    mixed = torch.empty_like(q)
    grid = (triton.cdiv(queries * heads // kv_heads, rows) * kv_heads,)
    scale = math.log2(math.e) / math.sqrt(head_dim)
    sizes = (kv_heads, heads // kv_heads, head_dim, rows, columns)
    _attend[grid](q, k, v, mixed, queries, keys, scale, *sizes, num_warps=warps, num_stages=stages)
    return mixed


@triton.jit(do_not_specialize=["queries", "keys"])
def _attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    mixed: tl.tensor,
    queries: int,
    keys: int,
    scale: float,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    head_dim: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    """A program's rows are queries of one KV head, by position and then by head. The longest programs start first."""
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    head = program % kv_heads
    first = program // kv_heads * rows
    row = first + tl.arange(0, rows)
    token = tl.minimum(row // group, queries - 1)
    dimension = tl.arange(0, head_dim)[None, :]
    places = ((token * kv_heads + head) * group + row % group)[:, None] * head_dim + dimension
    query = tl.load(q + places)
    column = tl.arange(0, columns)
    position_stride: tl.constexpr = kv_heads * head_dim
    offsets = column[:, None] * position_stride + head * head_dim + dimension

    peak = tl.full((rows,), -1e30, tl.float32)
    total = tl.zeros((rows,), tl.float32)
    sums = tl.zeros((rows, head_dim), tl.float32)
    past = keys - queries
    unmasked = (past + first // group) // columns * columns
    for _ in range(0, unmasked, columns):
        scores = tl.dot(query, tl.trans(tl.load(k + offsets)))
        sums, total, peak = _add(sums, total, peak, scores, tl.load(v + offsets), scale)
        k += columns * position_stride
        v += columns * position_stride
    for start in range(unmasked, tl.minimum(keys, past + (first + rows - 1) // group + 1), columns):
        exists = (start + column < keys)[:, None]
        scores = tl.dot(query, tl.trans(tl.load(k + offsets, exists, 0.0)))
        scores = tl.where((start + column)[None, :] <= (past + token)[:, None], scores, -float("inf"))
        sums, total, peak = _add(sums, total, peak, scores, tl.load(v + offsets, exists, 0.0), scale)
        k += columns * position_stride
        v += columns * position_stride
    tl.store(mixed + places, (sums / total[:, None]).to(query.dtype), (row < queries * group)[:, None])


@triton.jit
def _add(
    sums: tl.tensor, total: tl.tensor, peak: tl.tensor, scores: tl.tensor, values: tl.tensor, scale: float
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    higher = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - higher[:, None])
    fade = tl.exp2(peak - higher)
    return tl.dot(weights.to(values.dtype), values, sums * fade[:, None]), total * fade + tl.sum(weights, 1), higher
