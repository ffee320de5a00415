"""Kernels that score an indexer's keys where they lie, and choose each token's highest. A tie goes to the earlier."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from monolane.fused import is_hopper
from monolane.fused.operands import PagedLayer

_SCORES = 1 << 25  # that are held at a time. The candidates among them get as much room again
_TILE_VALUES = 1 << 14  # of the queries of one program
_TILE_KEYS = 64
_KEY_SHARES = 16  # so many programs share the keys of a tile of queries
_ROW_MULTIPLE = 16
_LOWEST = tl.constexpr(-(2**31))  # as a score


def choose(
    queries: Tensor,
    head_weights: Tensor | None,
    positions: Tensor,
    keys: PagedLayer,
    stride: int,
    count: int,
    longest: int,
) -> Tensor:
    """See `Indexer.choose`. Here `queries` is [token, head, dim], and ready. No context is longer than `longest`."""
    (tokens, heads, dim), spans = queries.shape, keys.tables
    width = (longest // stride // _ROW_MULTIPLE + 1) * _ROW_MULTIPLE
    step = min(tokens, max(1, _SCORES // width))
    scores, candidates = (queries.new_empty((step, width), dtype=torch.int32) for _ in range(2))
    chosen = queries.new_empty((tokens, count), dtype=torch.int32)
    padded_heads = triton.next_power_of_2(heads)
    tile = max(1, min(_TILE_VALUES // dim, 128) // padded_heads)
    factors = queries if head_weights is None else head_weights
    for first in range(0, tokens, step):
        end = min(first + step, tokens)
        _score[(-(-(end - first) // tile), _KEY_SHARES)](
            *(queries, factors, keys.rows, spans.table, spans.pages, scores),
            *(len(spans.table), first, end, width, head_weights is not None, factors.stride(0), heads, dim),
            *(stride, count, keys.page_entries, padded_heads, tile, _TILE_KEYS, _KEY_SHARES),
            num_stages=2 if is_hopper(queries.device) else 1,  # other cards have less shared memory
        )
        padded = triton.next_power_of_2(count)
        _select[(end - first,)](scores, candidates, positions, chosen, first, width, stride, count, padded, 4 * padded)
    return chosen


@triton.jit(do_not_specialize=["chunk_count", "first_row", "end_row"])
def _score(
    queries: tl.tensor,
    factors: tl.tensor,
    keys: tl.tensor,
    chunks: tl.tensor,
    pages: tl.tensor,
    scores: tl.tensor,
    chunk_count: tl.tensor,
    first_row: tl.tensor,
    end_row: tl.tensor,
    width: tl.tensor,
    WEIGHTED: tl.constexpr,
    FACTOR_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    STRIDE: tl.constexpr,
    CHOSEN: tl.constexpr,
    PAGE: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
    KEYS: tl.constexpr,
    SHARES: tl.constexpr,
) -> None:
    """Scores are stored as whole numbers of the same order. Those of entries that a token does not see are junk."""
    start = first_row + tl.program_id(0) * TOKENS
    end = tl.minimum(start + TOKENS, end_row)
    column, dim, row = tl.arange(0, TOKENS * PADDED_HEADS), tl.arange(0, DIM), start + tl.arange(0, TOKENS)
    token, head = (start + column // PADDED_HEADS).to(tl.int64), column % PADDED_HEADS
    exists = (token < end) & (head < HEADS)
    q = tl.load(queries + (token * HEADS + head)[None, :] * DIM + dim[:, None], exists[None, :], other=0.0)
    if WEIGHTED:
        weights = tl.load(factors + token * FACTOR_STRIDE + head, exists, other=0.0).to(tl.float32)
    for chunk in range(chunk_count):
        chunk_row, own_pages = tl.load(chunks + 4 * chunk), pages + tl.load(chunks + 4 * chunk + 3)
        low, high = tl.maximum(start, chunk_row), tl.minimum(end, chunk_row + tl.load(chunks + 4 * chunk + 1))
        count = (tl.load(chunks + 4 * chunk + 2) + high - chunk_row) // STRIDE
        count = tl.where((low < high) & (count > CHOSEN), count, 0)
        for first in range(tl.program_id(1) * KEYS, count, SHARES * KEYS):
            entry = first + tl.arange(0, KEYS)
            place = tl.load(own_pages + entry // PAGE, entry < count, other=0).to(tl.int64) * PAGE + entry % PAGE
            offsets = (place // 16 * (16 * DIM) + place % 16 * 8)[:, None] + (dim // 8 * 128 + dim % 8)[None, :]
            parts = tl.maximum(tl.dot(tl.load(keys + offsets, (entry < count)[:, None], other=0.0), q), 0.0)
            if WEIGHTED:
                parts *= weights[None, :]
            sums = tl.sum(tl.reshape(parts, (KEYS, TOKENS, PADDED_HEADS)), axis=2)
            bits = tl.where(tl.abs(sums) > 0.0, sums, 0.0).to(tl.int32, bitcast=True)  # no NaN, and one zero
            own = ((row >= low) & (row < high))[None, :] & (entry < count)[:, None]
            tl.store(
                scores + (row - first_row)[None, :] * width + entry[:, None], bits ^ (bits >> 31 & 0x7FFFFFFF), own
            )


@triton.jit(do_not_specialize=["first_row"])
def _select(
    scores: tl.tensor,
    candidates: tl.tensor,
    positions: tl.tensor,
    chosen: tl.tensor,
    first_row: tl.tensor,
    width: tl.tensor,
    STRIDE: tl.constexpr,
    CHOSEN: tl.constexpr,
    PADDED: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A long row is read only twice: for a bound that its winners all reach, and for the few entries that do."""
    row, token = tl.program_id(0) * width, first_row + tl.program_id(0)
    count, own = (tl.load(positions + token) + 1) // STRIDE, chosen + token.to(tl.int64) * CHOSEN
    if count <= CHOSEN:
        place = tl.arange(0, PADDED)
        tl.store(own + place, tl.where(place < count, place, -1), place < CHOSEN)
    else:
        lane, peaks = tl.arange(0, STEP), tl.full((STEP,), _LOWEST, tl.int32)
        for first in range(0, count, STEP):
            peaks = tl.maximum(peaks, tl.load(scores + row + first + lane, first + lane < count, other=_LOWEST))
        bound = tl.full((), _LOWEST, tl.int32)
        for bit in range(32):
            trial = _raised(bound, bit)
            bound = tl.where(tl.sum((peaks >= trial).to(tl.int32), axis=0) >= CHOSEN, trial, bound)
        left = tl.full((), 0, tl.int32)
        for first in range(0, count, STEP):
            score = tl.load(scores + row + first + lane, first + lane < count, other=_LOWEST)
            left = _append(candidates + row, left, first + lane, (first + lane < count) & (score >= bound))
        tl.debug_barrier()
        _choose_among(scores + row, candidates + row, left, own, CHOSEN, 2 * PADDED)


@triton.jit
def _choose_among(
    scores: tl.tensor,
    candidates: tl.tensor,
    count: tl.tensor,
    chosen: tl.tensor,
    CHOSEN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Finds the lowest winning score bit by bit. Nearly always, all candidates are in the first step's registers."""
    _, head = _candidates(scores, candidates, 0, count, STEP)
    lowest, above = tl.full((), _LOWEST, tl.int32), tl.full((), 0, tl.int32)
    for bit in range(32):
        trial = _raised(lowest, bit)
        reached = (head >= trial).to(tl.int32)
        for first in range(STEP, count, STEP):
            reached += (_candidates(scores, candidates, first, count, STEP)[1] >= trial).to(tl.int32)
        total = tl.sum(reached, axis=0)
        # The last trial that fails is one more than the result.
        lowest, above = tl.where(total >= CHOSEN, trial, lowest), tl.where(total >= CHOSEN, above, total)
    taken, tied = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
    for first in range(0, count, STEP):
        entries, score = _candidates(scores, candidates, first, count, STEP)
        ties = (score == lowest).to(tl.int32)
        wins = (score > lowest) | ((score == lowest) & (tied + tl.cumsum(ties, axis=0) <= CHOSEN - above))
        taken, tied = _append(chosen, taken, entries, wins), tied + tl.sum(ties, axis=0)


@triton.jit
def _raised(score: tl.tensor, bit: tl.tensor) -> tl.tensor:
    """`score` plus the value of one of its 32 bits, where bit 0 is the highest."""
    return (score.to(tl.int64) + (tl.full((), 2**31, tl.int64) >> bit)).to(tl.int32)


@triton.jit
def _candidates(
    scores: tl.tensor, candidates: tl.tensor, first: tl.tensor, count: tl.tensor, STEP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    place = first + tl.arange(0, STEP)
    entries = tl.load(candidates + place, place < count, other=0)
    return entries, tl.load(scores + entries, place < count, other=_LOWEST)


@triton.jit
def _append(target: tl.tensor, length: tl.tensor, values: tl.tensor, kept: tl.tensor) -> tl.tensor:
    """Returns the new length."""
    tl.store(target + length + tl.cumsum(kept.to(tl.int32), axis=0) - 1, values, kept)
    return length + tl.sum(kept.to(tl.int32), axis=0)
