"""Kernels for a residual of several streams, which are FP32 [token, stream, hidden]."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_COLUMNS = 1024  # of each stream, that a program takes at a time


def join(streams: Tensor, write: Tensor, carry: Tensor, output: Tensor) -> Tensor:
    """New streams: the old ones mixed by `carry`, plus `output` times each one's `write`."""
    (tokens, count, hidden), joined = streams.shape, torch.empty_like(streams)
    _join[(tokens, -(-hidden // _COLUMNS))](streams, write, carry, output, joined, count, hidden, _COLUMNS)
    return joined


@triton.jit
def _join(
    streams: tl.tensor,
    write: tl.tensor,
    carry: tl.tensor,
    output: tl.tensor,
    joined: tl.tensor,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, stream = tl.program_id(0).to(tl.int64), tl.arange(0, STREAMS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, first = column < HIDDEN, token * STREAMS
    sums = tl.load(write + first + stream) * tl.load(output + token * HIDDEN + column, inside).to(tl.float32)
    for old in tl.static_range(STREAMS):
        shares = tl.load(carry + (first + old) * STREAMS + stream)
        sums += shares * tl.load(streams + (first + old) * HIDDEN + column, inside)
    tl.store(joined + (first + stream) * HIDDEN + column, sums, inside)


def hyper_connect(
    streams: Tensor, mixed: Tensor, base: Tensor, scale: Tensor, eps: float, floor: float, rounds: int
) -> tuple[Tensor, Tensor, Tensor]:
    """A block's input, `write` and `carry`. `mixed` is the mixer's product with the streams, not yet normalised."""
    tokens, count, hidden = streams.shape
    out = (
        streams.new_empty((tokens, hidden)),
        streams.new_empty((tokens, count)),
        streams.new_empty((tokens, count, count)),
    )
    _hyper_connect[(tokens,)](streams, mixed, base, scale, *out, eps, floor, rounds, count, hidden, _COLUMNS)
    return out


@triton.jit
def _hyper_connect(
    streams: tl.tensor,
    mixed: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    x: tl.tensor,
    write: tl.tensor,
    carry: tl.tensor,
    eps: tl.tensor,
    floor: tl.tensor,
    ROUNDS: tl.constexpr,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, stream = tl.program_id(0).to(tl.int64), tl.arange(0, STREAMS)
    rows = streams + (token * STREAMS + stream[:, None]) * HIDDEN
    squares = tl.zeros((STREAMS, COLUMNS), tl.float32)
    for first in range(0, HIDDEN, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        values = tl.load(rows + column[None, :], column[None, :] < HIDDEN, other=0.0)
        squares += values * values
    factor = tl.rsqrt(tl.sum(tl.sum(squares, axis=1), axis=0) / (STREAMS * HIDDEN) + eps)
    mixed += token * STREAMS * (2 + STREAMS)

    read = 1 / (1 + tl.exp(-_logits(mixed, base, scale, factor, stream))) + floor
    for first in range(0, HIDDEN, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        values = tl.load(rows + column[None, :], column[None, :] < HIDDEN, other=0.0)
        tl.store(x + token * HIDDEN + column, tl.sum(read[:, None] * values, axis=0), column < HIDDEN)
    writes = 2 / (1 + tl.exp(-_logits(mixed, base, scale + 1, factor, STREAMS + stream)))
    tl.store(write + token * STREAMS + stream, writes)

    entry = stream[:, None] * STREAMS + stream[None, :]
    matrix = _logits(mixed, base, scale + 2, factor, 2 * STREAMS + entry)
    matrix = tl.exp(matrix - tl.max(matrix, axis=1)[:, None])
    matrix = matrix / tl.sum(matrix, axis=1)[:, None] + floor
    matrix /= tl.sum(matrix, axis=0)[None, :] + floor
    for _ in range(ROUNDS - 1):
        matrix /= tl.sum(matrix, axis=1)[:, None] + floor
        matrix /= tl.sum(matrix, axis=0)[None, :] + floor
    tl.store(carry + token * STREAMS * STREAMS + entry, matrix)


@triton.jit
def _logits(mixed: tl.tensor, base: tl.tensor, scale: tl.tensor, factor: tl.tensor, outputs: tl.tensor) -> tl.tensor:
    return tl.load(mixed + outputs) * (factor * tl.load(scale)) + tl.load(base + outputs)
