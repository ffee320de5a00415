"""Attention over each token's own lists of entries, which it gathers from their pages. A token's heads share them."""

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from monolane.fused import is_hopper
from monolane.fused.operands import EntryList

_LEAST_HEADS = 16  # of a tensor-core product
# The most heads of a program, the entries that it takes at a time, and the stages of its loads. On an H100, programs of
# 32 heads took more than twice as long. Other cards have less shared memory.
_ON_HOPPER, _ELSEWHERE = (64, 64, 2), (16, 16, 1)


def attend_in_place(queries: Tensor, lists: Sequence[EntryList], sinks: Tensor, eps: float) -> None:
    """There are one or two lists, and only the second may have chosen entries."""
    (tokens, heads, dim), first, second = queries.shape, lists[0], lists[-1]
    most_heads, step, stages = _ON_HOPPER if is_hopper(queries.device) else _ELSEWHERE
    taken = min(most_heads, max(_LEAST_HEADS, triton.next_power_of_2(heads)))
    chosen = second.counts if second.chosen is None else second.chosen
    _attend[(tokens * -(-heads // taken),)](
        queries,
        sinks,
        *(first.rows, first.pages, first.first_pages, first.counts, first.firsts),
        *(second.rows, second.pages, second.first_pages, second.counts, chosen),
        0 if second.chosen is None else second.longest,
        float(eps),
        math.log2(math.e),
        *(heads, dim, first.page_entries, second.page_entries, len(lists) > 1),
        *(taken, triton.next_power_of_2(dim), step),
        num_warps=8 if taken * dim > 4096 else 4,
        num_stages=stages,
    )


@triton.jit(do_not_specialize=["choices"])
def _attend(
    queries: tl.tensor,
    sinks: tl.tensor,
    window_rows: tl.tensor,
    window_pages: tl.tensor,
    window_tables: tl.tensor,
    window_counts: tl.tensor,
    window_firsts: tl.tensor,
    more_rows: tl.tensor,
    more_pages: tl.tensor,
    more_tables: tl.tensor,
    more_counts: tl.tensor,
    chosen: tl.tensor,
    choices: tl.tensor,
    eps: tl.tensor,
    log2_e: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WINDOW_PAGE: tl.constexpr,
    MORE_PAGE: tl.constexpr,
    HAS_MORE: tl.constexpr,
    TAKEN: tl.constexpr,
    PADDED: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    parts: tl.constexpr = (HEADS + TAKEN - 1) // TAKEN
    token = (tl.program_id(0) // parts).to(tl.int64)
    head, dim = tl.program_id(0) % parts * TAKEN + tl.arange(0, TAKEN), tl.arange(0, PADDED)[None, :]
    own, inside = queries + (token * HEADS + head[:, None]) * DIM + dim, (head[:, None] < HEADS) & (dim < DIM)
    q = tl.load(own, inside, other=0.0)
    scales = log2_e * tl.rsqrt(tl.sum(q.to(tl.float32) * q.to(tl.float32), axis=1) + eps * DIM)

    peaks = tl.load(sinks + head, head < HEADS, other=0.0) * log2_e
    totals, sums = tl.full((TAKEN,), 1.0, tl.float32), tl.zeros((TAKEN, PADDED), tl.float32)
    pages, count = window_pages + tl.load(window_tables + token), tl.load(window_counts + token)
    first = tl.load(window_firsts + token)
    for start in range(0, count, STEP):
        order = start + tl.arange(0, STEP)
        entries = _gather(window_rows, pages, first + order, order < count, WINDOW_PAGE, DIM, PADDED)
        peaks, totals, sums = _add(q, scales, entries, order < count, peaks, totals, sums)
    if HAS_MORE:
        pages, count = more_pages + tl.load(more_tables + token), tl.load(more_counts + token)
        for start in range(0, count, STEP):
            order = start + tl.arange(0, STEP)
            listed = tl.load(chosen + token * choices + order, order < tl.minimum(count, choices), other=0)
            entries = _gather(
                more_rows, pages, tl.where(choices > 0, listed, order), order < count, MORE_PAGE, DIM, PADDED
            )
            peaks, totals, sums = _add(q, scales, entries, order < count, peaks, totals, sums)
    tl.store(own, sums / totals[:, None], inside)


@triton.jit
def _gather(
    rows: tl.tensor,
    pages: tl.tensor,
    entry: tl.tensor,
    seen: tl.tensor,
    PAGE: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    place = tl.load(pages + entry // PAGE, seen, other=0).to(tl.int64) * PAGE + entry % PAGE
    dim = tl.arange(0, PADDED)[None, :]
    return tl.load(rows + place[:, None] * DIM + dim, seen[:, None] & (dim < DIM), other=0.0)


@triton.jit
def _add(
    q: tl.tensor,
    scales: tl.tensor,
    entries: tl.tensor,
    seen: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    sums: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of an online softmax in base 2."""
    scores = tl.where(seen[None, :], tl.dot(q, tl.trans(entries)) * scales[:, None], float("-inf"))
    higher = tl.maximum(peaks, tl.max(scores, axis=1))
    fades, shares = tl.exp2(peaks - higher), tl.exp2(scores - higher[:, None])
    sums = tl.dot(shares.to(entries.dtype), entries, sums * fades[:, None])
    return higher, totals * fades + tl.sum(shares, axis=1), sums
