"""Gated attention over the groups of positions that an indexer chose for each token, and over its unfinished group.

A token that gathers its own keys shares none of that work with its neighbours. So on Hopper, the early positions go
through all their keys instead, in the kernel of dense attention, with a mask.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from monolane.fused import paged_attention
from monolane.fused.operands import PageTables

# By arithmetic, and not yet by measurement: with Qwen4's heads, gathering moves 4 MB a token through L2, in which time
# the tensor cores go through about this many keys.
MASKED_POSITIONS = 32768
_WORD_KEYS = 32
_LEAST_HEADS = 16  # of a tensor-core product
_STEP_KEYS = 32


def attend(
    queries: Tensor,
    gates: Tensor,
    chosen: Tensor,
    stride: int,
    layer: Tensor,
    spans: PageTables,
    positions: Tensor,
    masks: bool,
) -> Tensor:
    """[token, head * head_dim]. `chosen` is as `Indexer.choose` gives it, and `masks` allows the dense kernel."""
    (tokens, heads, dim), (_, kv_heads, blocks, *_) = queries.shape, layer.shape
    masked, count = MASKED_POSITIONS if masks else 0, chosen.shape[1]
    if masks:
        words = (masked + paged_attention.BLOCKINGS[dim][1]) // _WORD_KEYS  # the last tile of keys may reach beyond
        mask = queries.new_zeros((tokens, words), dtype=torch.int32)
        _mark[(tokens,)](chosen, positions, mask, masked, words, stride, count, triton.next_power_of_2(count + 1))
        chunks = spans.table.clone()
        torch.minimum(chunks[:, 1], (masked - chunks[:, 2]).clamp_(min=0), out=chunks[:, 1])
        rows = paged_attention.attend(queries, layer, chunks, spans.pages, None, None, gates, mask=mask)
    else:
        rows = queries.new_empty((tokens, heads * dim))
    group = heads // kv_heads
    _gather_and_attend[(tokens, kv_heads)](
        *(queries, gates, chosen, layer, spans.pages, spans.first_pages, positions, rows),
        *(math.log2(math.e) / math.sqrt(dim), masked, gates.stride(0), kv_heads, group, dim, blocks, stride, count),
        *(max(_LEAST_HEADS, triton.next_power_of_2(group)), triton.next_power_of_2(dim), _STEP_KEYS),
        num_stages=1,
    )
    return rows


@triton.jit
def _mark(
    chosen: tl.tensor,
    positions: tl.tensor,
    mask: tl.tensor,
    MASKED: tl.constexpr,
    WORDS: tl.constexpr,
    STRIDE: tl.constexpr,
    CHOSEN: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    token, place = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    own = tl.load(positions + token)
    if (own >= 0) & (own < MASKED):
        group = tl.load(chosen + token * CHOSEN + place, place < CHOSEN, other=-1)
        first = tl.where(place == CHOSEN, (own + 1) // STRIDE, group) * STRIDE
        bits = ((1 << STRIDE) - 1) << (first & 31)
        tl.atomic_or(mask + token * WORDS + first // 32, bits, first >= 0, sem="relaxed")


@triton.jit
def _gather_and_attend(
    queries: tl.tensor,
    gates: tl.tensor,
    chosen: tl.tensor,
    layer: tl.tensor,
    pages: tl.tensor,
    first_pages: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    MASKED: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCKS: tl.constexpr,
    STRIDE: tl.constexpr,
    CHOSEN: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    own = tl.load(positions + token)
    if own >= MASKED:
        member, dim = tl.arange(0, HEADS)[:, None], tl.arange(0, PADDED)[None, :]
        offset, inside = (kv_head * GROUP + member) * DIM + dim, (member < GROUP) & (dim < DIM)
        q = tl.load(queries + token * (KV_HEADS * GROUP * DIM) + offset, inside, other=0.0)
        groups, own_pages = chosen + token * CHOSEN, pages + tl.load(first_pages + token)
        peaks = tl.full((HEADS,), float("-inf"), tl.float32)
        totals, sums = tl.zeros((HEADS,), tl.float32), tl.zeros((HEADS, PADDED), tl.float32)
        next_places = _places(groups, own_pages, own, kv_head, 0, KV_HEADS, DIM, BLOCKS, STRIDE, CHOSEN, STEP)
        for first in range(0, tl.minimum(own + 1, CHOSEN * STRIDE + (own + 1) % STRIDE), STEP):
            places = next_places
            keys, values = (
                _rows_at(layer, places, DIM, PADDED, STEP),
                _rows_at(layer + 16 * DIM, places, DIM, PADDED, STEP),
            )
            next_places = _places(
                groups, own_pages, own, kv_head, first + STEP, KV_HEADS, DIM, BLOCKS, STRIDE, CHOSEN, STEP
            )
            scores = tl.where(places[None, :] >= 0, tl.dot(q, tl.trans(keys)) * scale, float("-inf"))
            higher = tl.maximum(peaks, tl.max(scores, axis=1))
            fades, shares = tl.exp2(peaks - higher), tl.exp2(scores - higher[:, None])
            sums = tl.dot(shares.to(values.dtype), values, sums * fades[:, None])
            peaks, totals = higher, totals * fades + tl.sum(shares, axis=1)
        gate = tl.load(gates + token * GATE_STRIDE + offset, inside, other=0.0).to(tl.float32)
        tl.store(
            rows + token * (KV_HEADS * GROUP * DIM) + offset, sums / (totals[:, None] * (1.0 + tl.exp(-gate))), inside
        )


@triton.jit
def _places(
    groups: tl.tensor,
    pages: tl.tensor,
    own: tl.tensor,
    kv_head: tl.tensor,
    first: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCKS: tl.constexpr,
    STRIDE: tl.constexpr,
    CHOSEN: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Where STEP of the token's keys, from number `first` on, start in the layer; -1 for those past its last.

    A place counts vecs of 16 bytes, so int32 serves a layer of up to 32 GiB.
    """
    key, whole = first + tl.arange(0, STEP), (own + 1) // STRIDE
    listed = tl.minimum(whole, CHOSEN)
    group = tl.load(groups + key // STRIDE, key // STRIDE < listed, other=0)
    position = tl.where(key // STRIDE < listed, group * STRIDE + key % STRIDE, key + (whole - listed) * STRIDE)
    page = tl.load(pages + position // (16 * BLOCKS), position <= own, other=0)
    block = (page * KV_HEADS + kv_head) * BLOCKS + position // 16 % BLOCKS
    return tl.where(position <= own, block * (4 * DIM) + position % 16, -1)


@triton.jit
def _rows_at(
    part: tl.tensor, places: tl.tensor, DIM: tl.constexpr, PADDED: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """[key, dimension]. Neighbouring lanes load the same vec of neighbouring keys, which lie side by side."""
    vec, place = tl.arange(0, PADDED // 8)[:, None, None], places[None, :, None]
    offsets = (place + vec * 16).to(tl.int64) * 8 + tl.arange(0, 8)[None, None, :]
    vecs = tl.load(part + offsets, (place >= 0) & (vec < DIM // 8), other=0.0)
    return tl.reshape(tl.permute(vecs, (1, 0, 2)), (STEP, PADDED))
