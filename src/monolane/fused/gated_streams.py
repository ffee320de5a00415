"""Kernels for a residual of several streams that a block reads through gates: what lies between its products."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_WARP_VALUES = 512  # of a row: 16 a lane
_MAX_WARPS = 16
_MIXED_VALUES = 1024  # of each stream, for one program


def join_and_normalize(
    streams: Tensor, write: Tensor | None, output: Tensor | None, gains: Tensor, eps: float
) -> Tensor:
    """Adds `write` times `output` to `streams` in place, and returns each stream's RMSNorm, side by side."""
    tokens, count, width = streams.shape
    normed, padded = gains.new_empty((tokens, count * width)), triton.next_power_of_2(width)
    adds = write is not None and output is not None
    tensors = (streams, write if adds else streams, output if adds else normed, gains, normed)
    warps = min(max(1, padded // _WARP_VALUES), _MAX_WARPS)
    _join_and_normalize[(tokens * count,)](*tensors, int(adds), float(eps), count, width, padded, num_warps=warps)
    return normed


@triton.jit(do_not_specialize=["adds"])
def _join_and_normalize(
    streams: tl.tensor,
    write: tl.tensor,
    output: tl.tensor,
    gains: tl.tensor,
    normed: tl.tensor,
    adds: tl.tensor,
    eps: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    inside = column < WIDTH
    x = tl.load(streams + row * WIDTH + column, inside, other=0.0)
    if adds != 0:
        x += tl.load(write + row) * tl.load(output + row // COUNT * WIDTH + column, inside, other=0.0).to(tl.float32)
        tl.store(streams + row * WIDTH + column, x, inside)
    own = tl.load(gains + row % COUNT * WIDTH + column, inside, other=0.0).to(tl.float32)
    tl.store(normed + row * WIDTH + column, x * tl.rsqrt(tl.sum(x * x, axis=0) / WIDTH + eps) * own, inside)


def activate(inner: Tensor, rank: int, count: int) -> tuple[Tensor, Tensor]:
    """Of `inner / count`: SiLU of its first `rank` columns, and in FP32 twice the sigmoid of any others."""
    tokens, width = inner.shape
    activations, write = inner.new_empty((tokens, rank)), inner.new_empty((tokens, count), dtype=torch.float32)
    _activate[(tokens,)](inner, activations, write, inner.stride(0), width, rank, count, triton.next_power_of_2(width))
    return activations, write


@triton.jit
def _activate(
    inner: tl.tensor,
    activations: tl.tensor,
    write: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    COUNT: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    x = tl.load(inner + token * STRIDE + column, column < WIDTH, other=0.0).to(tl.float32) / COUNT
    opened = 1.0 / (1.0 + tl.exp(-x))
    tl.store(activations + token * RANK + column, x * opened, column < RANK)
    tl.store(write + token * COUNT + column - RANK, 2.0 * opened, (column >= RANK) & (column < RANK + COUNT))


def gated_mean(gates: Tensor, normed: Tensor, count: int) -> Tensor:
    """Over the streams, of the sigmoid of `gates` times `normed`. Both have the streams side by side."""
    tokens, width = len(normed), normed.shape[1] // count
    mean = normed.new_empty((tokens, width))
    _gated_mean[(tokens, -(-width // _MIXED_VALUES))](gates, normed, mean, count, width, _MIXED_VALUES)
    return mean


@triton.jit
def _gated_mean(
    gates: tl.tensor, normed: tl.tensor, mean: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr, VALUES: tl.constexpr
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * VALUES + tl.arange(0, VALUES)
    total = tl.zeros((VALUES,), tl.float32)
    for stream in tl.static_range(COUNT):
        place = (token * COUNT + stream) * WIDTH + column
        gate = tl.load(gates + place, column < WIDTH, other=0.0).to(tl.float32)
        total += tl.load(normed + place, column < WIDTH, other=0.0).to(tl.float32) / (1.0 + tl.exp(-gate))
    tl.store(mean + token * WIDTH + column, total / COUNT, column < WIDTH)
