"""Kernels that prepare latent attention's entries and queries. Its RoPE turns neighbouring dimensions."""

import triton
import triton.language as tl
from torch import Tensor

_TOKENS = 4  # whose entries one program stores
_HEADS = 32  # that one program turns


def store_entries(
    entries: Tensor, gain: Tensor, eps: float, turns: Tensor, positions: Tensor, layer: Tensor, places: Tensor
) -> None:
    """Normalises the start of each entry, turns the rest by the whole RoPE table `turns`, and writes it to its page.

    The rows of `entries` need not be contiguous. `places` is that of `Spans`, and a negative position is padding.
    """
    (tokens, width), (rank,) = entries.shape, gain.shape
    sizes = (entries.stride(0), rank, width - rank, triton.next_power_of_2(rank), triton.next_power_of_2(width - rank))
    _store_entries[(-(-tokens // _TOKENS),)](
        entries, gain, turns, positions, layer, places, tokens, float(eps), *sizes, _TOKENS
    )


@triton.jit(do_not_specialize=["tokens"])
def _store_entries(
    entries: tl.tensor,
    gain: tl.tensor,
    turns: tl.tensor,
    positions: tl.tensor,
    layer: tl.tensor,
    places: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    STRIDE: tl.constexpr,
    RANK: tl.constexpr,
    ROPE: tl.constexpr,
    PADDED_RANK: tl.constexpr,
    PADDED_ROPE: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    position = tl.load(positions + token, token < tokens, other=-1).to(tl.int64)
    place = tl.load(places + token, token < tokens, other=0).to(tl.int64)
    source = entries + token * STRIDE
    target = layer + place // 16 * (16 * (RANK + ROPE)) + place % 16 * 8

    dim = tl.arange(0, PADDED_RANK)[None, :]
    inside = (position >= 0) & (dim < RANK)
    x = tl.load(source + dim, inside, other=0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, axis=1)[:, None] / RANK + eps)
    tl.store(target + dim // 8 * (16 * 8) + dim % 8, x * tl.load(gain + dim, dim < RANK).to(tl.float32), inside)

    rotary = tl.arange(0, PADDED_ROPE)[None, :]
    rotated = _rotated(source + RANK, turns, position, ROPE, PADDED_ROPE, TOKENS, False)
    tl.store(target + (RANK + rotary) // 8 * (16 * 8) + rotary % 8, rotated, (position >= 0) & (rotary < ROPE))


def rotate_in_place(x: Tensor, turns: Tensor, positions: Tensor, *, back: bool = False) -> None:
    """`x` is [token, head, dimension], and only its last axis need be contiguous."""
    tokens, heads, width = x.shape
    sizes = (x.stride(0), x.stride(1), heads, width, triton.next_power_of_2(width), _HEADS)
    _rotate_in_place[(-(-tokens * heads // _HEADS),)](x, turns, positions, tokens, *sizes, back)


@triton.jit(do_not_specialize=["tokens"])
def _rotate_in_place(
    x: tl.tensor,
    turns: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    ROPE: tl.constexpr,
    PADDED: tl.constexpr,
    STEP: tl.constexpr,
    BACK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * STEP + tl.arange(0, STEP)[:, None]
    position = tl.load(positions + row // HEADS, row < tokens * HEADS, other=-1).to(tl.int64)
    rows, dim = x + row // HEADS * TOKEN_STRIDE + row % HEADS * HEAD_STRIDE, tl.arange(0, PADDED)[None, :]
    tl.store(rows + dim, _rotated(rows, turns, position, ROPE, PADDED, STEP, BACK), (position >= 0) & (dim < ROPE))


@triton.jit
def _rotated(
    rows: tl.tensor,
    turns: tl.tensor,
    position: tl.tensor,
    ROPE: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    BACK: tl.constexpr,
) -> tl.tensor:
    dim, pair = tl.arange(0, PADDED)[None, :], tl.arange(0, PADDED // 2)[None, :]
    x = tl.load(rows + dim, (position >= 0) & (dim < ROPE), other=0.0).to(tl.float32)
    even, odd = tl.split(tl.reshape(x, (ROWS, PADDED // 2, 2)))
    cosines, inside = turns + position * ROPE + pair, (position >= 0) & (pair < ROPE // 2)
    cos, sin = tl.load(cosines, inside, other=0.0), tl.load(cosines + ROPE // 2, inside, other=0.0)
    if BACK:
        sin = -sin
    return tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), (ROWS, PADDED))
