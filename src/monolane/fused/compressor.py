"""Kernels that make a compressor's entries, and that treat an indexer's queries alike."""

import triton
import triton.language as tl
from torch import Tensor

from monolane.fused.operands import PagedLayer


def remember(
    inputs: Tensor,
    positions: Tensor,
    kept: PagedLayer,
    entries: PagedLayer,
    *,
    gains: Tensor,
    gate_bias: Tensor | None,
    turns: Tensor,
    eps: float,
    stride: int,
    overlaps: bool,
) -> None:
    """See `Compressor.remember`. The rows of `inputs` need not be contiguous. No `gate_bias` means no gates."""
    (tokens, width), dim, gated = inputs.shape, len(gains), gate_bias is not None
    _keep[(tokens,)](
        inputs, positions, kept.tables.places, kept.rows, inputs.stride(0), width, triton.next_power_of_2(width)
    )
    _complete[(tokens,)](
        *(
            kept.rows,
            kept.tables.pages,
            kept.tables.first_pages,
            positions,
            gains,
            gate_bias if gated else gains,
            turns,
        ),
        *(entries.rows, entries.tables.places, float(eps), dim, stride, gated, 1 + overlaps, kept.page_entries),
        *(entries.block_entries, turns.shape[2], triton.next_power_of_2(dim // 2)),
        num_warps=1 + (dim > 128),
    )


@triton.jit
def _keep(
    inputs: tl.tensor,
    positions: tl.tensor,
    places: tl.tensor,
    kept: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    if tl.load(positions + token) >= 0:
        row = tl.load(inputs + token * STRIDE + column, column < WIDTH)
        tl.store(kept + tl.load(places + token).to(tl.int64) * WIDTH + column, row, column < WIDTH)


@triton.jit
def _complete(
    kept: tl.tensor,
    pages: tl.tensor,
    first_pages: tl.tensor,
    positions: tl.tensor,
    gains: tl.tensor,
    bias: tl.tensor,
    turns: tl.tensor,
    entries: tl.tensor,
    places: tl.tensor,
    eps: tl.tensor,
    DIM: tl.constexpr,
    STRIDE: tl.constexpr,
    GATED: tl.constexpr,
    HALVES: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    TURNED_PAIRS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """A token that ends a group pools it, by an online softmax for each channel."""
    token = tl.program_id(0)
    last = tl.load(positions + token)
    if (last >= 0) & (last % STRIDE == STRIDE - 1):
        channel = 2 * tl.arange(0, PAIRS)[:, None] + tl.arange(0, 2)[None, :]
        inside, own_pages = channel < DIM, pages + tl.load(first_pages + token)
        sums, totals = tl.zeros((PAIRS, 2), tl.float32), tl.zeros((PAIRS, 2), tl.float32)
        peaks = tl.full((PAIRS, 2), float("-inf"), tl.float32)
        for age in range(tl.minimum(HALVES * STRIDE, last + 1)):
            position, half = last - age, HALVES - 1 - age // STRIDE
            place = tl.load(own_pages + position // PAGE).to(tl.int64) * PAGE + position % PAGE
            row = kept + (place * HALVES * (1 + GATED) + half) * DIM + channel
            gates = tl.zeros((PAIRS, 2), tl.float32)
            if GATED:
                gates += tl.load(row + HALVES * DIM, inside, other=0.0).to(tl.float32)
                gates += tl.load(bias + (position % STRIDE * HALVES + half) * DIM + channel, inside, other=0.0)
            higher = tl.maximum(peaks, gates)
            fades, shares = tl.exp(peaks - higher), tl.exp(gates - higher)
            sums = sums * fades + shares * tl.load(row, inside, other=0.0).to(tl.float32)
            peaks, totals = higher, totals * fades + shares
        entry = _normalized(sums / totals, gains, channel, eps, DIM).to(entries.dtype.element_ty)
        entry = _turned(entry.to(tl.float32), turns, last + 1 - STRIDE, DIM, TURNED_PAIRS, PAIRS)
        number = (tl.load(places + token) // STRIDE).to(tl.int64)
        vec = (number // BLOCK * (DIM // 8) + channel // 8) * BLOCK + number % BLOCK
        tl.store(entries + vec * 8 + channel % 8, entry, inside)


def prepare_queries(queries: Tensor, gains: Tensor | None, eps: float, turns: Tensor, positions: Tensor) -> Tensor:
    """[token, head, dim], normalised by any `gains` and turned by the whole table. Tokens may lie apart."""
    tokens, heads, dim = queries.shape
    prepared = queries.new_empty(queries.shape)
    tensors = (queries, queries if gains is None else gains, turns, positions, prepared)
    constants = (queries.stride(0), heads, dim, gains is not None, turns.shape[2], triton.next_power_of_2(dim // 2))
    _prepare_query[(tokens * heads,)](*tensors, float(eps), *constants, num_warps=1)
    return prepared


@triton.jit
def _prepare_query(
    queries: tl.tensor,
    gains: tl.tensor,
    turns: tl.tensor,
    positions: tl.tensor,
    prepared: tl.tensor,
    eps: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    NORMED: tl.constexpr,
    TURNED_PAIRS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    channel = 2 * tl.arange(0, PAIRS)[:, None] + tl.arange(0, 2)[None, :]
    x = tl.load(queries + row // HEADS * STRIDE + row % HEADS * DIM + channel, channel < DIM, other=0.0)
    if NORMED:
        x = _normalized(x.to(tl.float32), gains, channel, eps, DIM).to(queries.dtype.element_ty)
    x = _turned(x.to(tl.float32), turns, tl.maximum(tl.load(positions + row // HEADS), 0), DIM, TURNED_PAIRS, PAIRS)
    tl.store(prepared + row * DIM + channel, x, channel < DIM)


@triton.jit
def _normalized(x: tl.tensor, gains: tl.tensor, channel: tl.tensor, eps: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    factor = tl.rsqrt(tl.sum(tl.sum(x * x, axis=1), axis=0) / DIM + eps)
    return x * factor * tl.load(gains + channel, channel < DIM, other=0.0).to(tl.float32)


@triton.jit
def _turned(
    x: tl.tensor, turns: tl.tensor, position: tl.tensor, DIM: tl.constexpr, TURNED: tl.constexpr, PAIRS: tl.constexpr
) -> tl.tensor:
    """Of [pair, 2], the last TURNED pairs."""
    pair = tl.arange(0, PAIRS) - (DIM // 2 - TURNED)
    angle, inside = turns + position.to(tl.int64) * (2 * TURNED) + pair, (pair >= 0) & (pair < TURNED)
    cos, sin = tl.load(angle, inside, other=1.0), tl.load(angle + TURNED, inside, other=0.0)
    even, odd = tl.split(x)
    return tl.join(even * cos - odd * sin, odd * cos + even * sin)
