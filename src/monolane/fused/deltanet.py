"""Kernels for Gated DeltaNet. A row of `qkvz` is a token's channels, and then its gates.

`states` is one layer's pool, [slot, value], and `segments` is the table of `memory.kinds.States`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from monolane.fused import is_hopper

_PROGRAM_VALUES = 2048  # of one head's, for each program that takes several tokens
_STEP_COLUMNS = 32  # of one head's state, for each program that takes one token: a cache line of each row
# Timed on an H200: the columns of one head's state that a program carries through a chunk, and the segments in flight.
_SCAN_COLUMNS = 32
_SCAN_STAGES = 3
_FIELDS = tl.constexpr(8)  # of a segment
_STEEPEST = tl.constexpr(-30.0)  # a log decay that leaves nothing. Below it, running sums would only lose their digits


def convolve(
    qkvz: Tensor,
    conv: Tensor,
    history: Tensor,
    segments: Tensor,
    length: int,
    first: int,
    heads: int,
    dim: int,
    eps: float | None,
) -> Tensor:
    """[token, head, dim]: SiLU of the convolution of the channels from `first`, at unit length given an `eps`.

    `history` is the view [slot, channel, place] of the states. These channels' part of it is brought up to date.
    """
    (tokens, width), (_, channels, places) = qkvz.shape, history.shape
    out = qkvz.new_empty((tokens, heads, dim))
    sizes = (history.stride(0), width, heads, dim, len(conv) // channels, places, triton.next_power_of_2(dim), length)
    grid = (segments.shape[0], heads)
    _convolve[grid](qkvz, conv, history, segments, out, first, eps, *sizes, num_warps=4 if length > 1 else 1)
    return out


@triton.jit
def _convolve(
    qkvz: tl.tensor,
    conv: tl.tensor,
    history: tl.tensor,
    segments: tl.tensor,
    out: tl.tensor,
    FIRST: tl.constexpr,
    EPS: tl.constexpr,
    SLOT_VALUES: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TAPS: tl.constexpr,
    PLACES: tl.constexpr,
    PADDED: tl.constexpr,
    LENGTH: tl.constexpr,
) -> None:
    first_row, count, earlier, chunk_count, source, target = _segment(segments, tl.program_id(0))
    if count == 0:
        return
    STEP: tl.constexpr = 16 if LENGTH > 1 else 1
    head, token, dim = tl.program_id(1), tl.arange(0, STEP)[:, None], tl.arange(0, PADDED)[None, :]
    channel = FIRST + head * DIM + dim
    inputs = qkvz + first_row * WIDTH + channel
    kept = history + source * SLOT_VALUES + channel * PLACES + (TAPS - 1)  # indexed by negative tokens
    weights = ()  # type: tuple[tl.tensor, ...]
    for tap in tl.static_range(TAPS):
        weights += (tl.load(conv + channel * TAPS + tap, dim < DIM, other=0.0).to(tl.float32),)
    total = tl.full((STEP, PADDED), 0.0, tl.float32)
    if earlier == 0:
        for back in tl.static_range(1, TAPS):
            before = tl.load(kept - back, (dim < DIM) & _unless_zeros(dim, source), other=0.0)
            for tap in tl.static_range(TAPS - back):
                total += tl.where(token == TAPS - 1 - back - tap, before * weights[tap], 0.0)
    for done in range(0, count, STEP):
        inside = (done + token < count) & (dim < DIM)
        for tap in tl.static_range(TAPS):
            read = done + token + (tap + 1 - TAPS)
            values = tl.load(inputs + read * WIDTH, inside & (read + earlier >= 0), other=0.0)
            total += values.to(tl.float32) * weights[tap]
        total = total / (1.0 + tl.exp(-total))
        if EPS is not None:
            total *= tl.rsqrt(tl.sum(total * total, axis=1)[:, None] + EPS)
        tl.store(out + ((first_row + done + token) * HEADS + head) * DIM + dim, total, inside)
        total = tl.full((STEP, PADDED), 0.0, tl.float32)

    if earlier == 0:  # only a chunk's first segment reads the history, so it also writes the new one
        first_count, first_target = _first_move(segments, tl.program_id(0))
        place = tl.arange(0, PLACES)[:, None]
        used = (place < TAPS - 1) & (dim < DIM)
        after = ()  # type: tuple[tl.tensor, ...]
        for move in tl.static_range(2):
            last = (chunk_count if move else first_count) + (1 - TAPS) + place
            fresh = tl.load(inputs + last * WIDTH, used & (last >= 0), other=0.0).to(tl.float32)
            after += (fresh + tl.load(kept + last, used & (last < 0) & _unless_zeros(dim, source), other=0.0),)
        tl.debug_barrier()  # a slot that is written may be the one that was read
        tl.store(history + first_target * SLOT_VALUES + channel * PLACES + place, after[0], dim < DIM)
        tl.store(history + target * SLOT_VALUES + channel * PLACES + place, after[1], dim < DIM)


@triton.jit
def _segment(segments: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    own = segments + index * _FIELDS
    source, target = tl.load(own + 4).to(tl.int64), tl.load(own + 5).to(tl.int64)
    return tl.load(own).to(tl.int64), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3), source, target


@triton.jit
def _first_move(segments: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(segments + index * _FIELDS + 6), tl.load(segments + index * _FIELDS + 7).to(tl.int64)


@triton.jit
def _unless_zeros(index: tl.tensor, source: tl.tensor) -> tl.tensor:
    """A mask like `index`, which is false if the state starts from zeros."""
    return index < tl.where(source >= 0, 1 << 30, 0)


@triton.jit
def _rates(
    ba: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor, row: tl.tensor, head: tl.tensor, HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The log decays of these rows, and the rates at which they correct the state."""
    b = tl.load(ba + row * (2 * HEADS) + head).to(tl.float32)
    a = tl.load(ba + row * (2 * HEADS) + HEADS + head).to(tl.float32) + tl.load(dt_bias + head).to(tl.float32)
    small = tl.exp(-tl.abs(a))  # the series keeps the digits that 1 + small would lose
    softplus = tl.where(a > 0, a, 0.0) + tl.where(small < 0.01, small * (1 - small * 0.5), tl.log(1 + small))
    log_decay = -tl.exp(tl.load(a_log + head).to(tl.float32)) * softplus
    return tl.where(log_decay < _STEEPEST, _STEEPEST, log_decay), 1.0 / (1.0 + tl.exp(-b))


def recall(
    qk: Tensor,
    v: Tensor,
    ba: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    states: Tensor,
    segments: Tensor,
    length: int,
    chunks: int,
) -> Tensor:
    """The delta rule. `qk` is [token, queries' heads and then keys', dim], and the result is shaped like `v`."""
    (tokens, heads, value_dim), (_, both_heads, key_dim) = v.shape, qk.shape
    out = torch.empty_like(v)
    keys = (both_heads // 2, heads, key_dim, triton.next_power_of_2(key_dim))
    state = (value_dim, states.stride(0), key_dim**-0.5)
    if length == 1:
        grid = (-(-value_dim // _STEP_COLUMNS), heads, chunks)
        _step[grid](qk, v, ba, a_log, dt_bias, states, segments, out, *keys, *state, _STEP_COLUMNS)
        return out
    solved, overlaps = v.new_empty((tokens, heads, length)), v.new_empty((tokens, heads, length))
    logs = states.new_empty((tokens, heads))
    _solve[(segments.shape[0], heads)](qk, ba, a_log, dt_bias, segments, solved, overlaps, logs, *keys, length)
    stages = _SCAN_STAGES if is_hopper(v.device) else 1  # other cards have less shared memory
    tensors = (qk, v, solved, overlaps, logs, states, segments, out)
    _scan[(-(-value_dim // _SCAN_COLUMNS), heads, chunks)](*tensors, *keys, *state, length, _SCAN_COLUMNS, stages)
    return out


@triton.jit
def _step(
    qk: tl.tensor,
    v: tl.tensor,
    ba: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    states: tl.tensor,
    segments: tl.tensor,
    out: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    SLOT_VALUES: tl.constexpr,
    SCALE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """For chunks of one token. A state's columns never meet, so each program takes a few."""
    row, count, _, _, source, target = _segment(segments, tl.program_id(2))
    if count == 0:
        return
    head, dim = tl.program_id(1), tl.arange(0, PADDED)[:, None]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    place, inside = states + (head * KEY_DIM + dim) * VALUE_DIM + column, (dim < KEY_DIM) & (column < VALUE_DIM)
    held = tl.load(place + source * SLOT_VALUES, inside & _unless_zeros(dim, source), other=0.0)
    own_query = qk + (row * (2 * KEY_HEADS) + head // (HEADS // KEY_HEADS)) * KEY_DIM + dim
    query = tl.load(own_query, dim < KEY_DIM, other=0.0).to(tl.float32)
    key = tl.load(own_query + KEY_HEADS * KEY_DIM, dim < KEY_DIM, other=0.0).to(tl.float32)
    own = (row * HEADS + head) * VALUE_DIM + column
    value = tl.load(v + own, column < VALUE_DIM, other=0.0).to(tl.float32)
    log_decay, rate = _rates(ba, a_log, dt_bias, row, head, HEADS)
    held *= tl.exp(log_decay)
    held += key * ((value - tl.sum(key * held, axis=0)[None, :]) * rate)
    tl.store(place + target * SLOT_VALUES, held, inside)
    tl.store(out + own, tl.sum(query * held, axis=0)[None, :] * SCALE, column < VALUE_DIM)


@triton.jit
def _solve(
    qk: tl.tensor,
    ba: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    segments: tl.tensor,
    solved: tl.tensor,
    overlaps: tl.tensor,
    logs: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    LENGTH: tl.constexpr,
) -> None:
    """All of a segment that does not depend on the state, as in `blocks.deltanet._recall`.

    `solved` turns the tokens' errors against the segment's first state into their corrections. `overlaps` says how much
    of each correction a query reads, and `logs` is the log decay since the segment's start.
    """
    first_row, count, _, _, _, _ = _segment(segments, tl.program_id(0))
    if count == 0:
        return
    head, token, dim = tl.program_id(1), tl.arange(0, LENGTH), tl.arange(0, PADDED)[None, :]
    later, earlier, row = token[:, None], token[None, :], first_row + tl.minimum(token, count - 1)
    own_queries = qk + (row[:, None] * (2 * KEY_HEADS) + head // (HEADS // KEY_HEADS)) * KEY_DIM + dim
    queries = tl.load(own_queries, dim < KEY_DIM, other=0.0)
    keys = tl.load(own_queries + KEY_HEADS * KEY_DIM, dim < KEY_DIM, other=0.0)
    log_decays, rates = _rates(ba, a_log, dt_bias, row, head, HEADS)
    sums = tl.cumsum(log_decays, 0)
    tl.store(logs + row * HEADS + head, sums, token < count)
    between = tl.exp(tl.where(later >= earlier, sums[:, None] - sums[None, :], -float("inf")))
    own = (row[:, None] * HEADS + head) * LENGTH + earlier
    tl.store(overlaps + own, tl.dot(queries, tl.trans(keys)) * between, later < count)

    # The inverse of 1 + `system`, from those of its diagonal blocks, which double in size. Keys have unit length, so
    # no entry is much above 1, and FP16 serves with three more bits than BF16.
    system = tl.where(later > earlier, tl.dot(keys, tl.trans(keys)) * between * rates[:, None], 0.0)
    inverse = tl.where(later == earlier, 1.0, tl.where(later // 2 == earlier // 2, -system, 0.0))
    for level in tl.static_range(1, 8):
        if 1 << level < LENGTH:
            corners = tl.where((later ^ earlier) >> level == 1, -system, 0.0).to(tl.float16)
            blocks = inverse.to(tl.float16)
            inverse = tl.dot(tl.dot(blocks, corners).to(tl.float16), blocks, inverse)
    tl.store(solved + own, inverse * rates[None, :], later < count)


@triton.jit
def _scan(
    qk: tl.tensor,
    v: tl.tensor,
    solved: tl.tensor,
    overlaps: tl.tensor,
    logs: tl.tensor,
    states: tl.tensor,
    segments: tl.tensor,
    out: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    SLOT_VALUES: tl.constexpr,
    SCALE: tl.constexpr,
    LENGTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Carries some columns of a state through a chunk's segments.

    All is transposed, so that whatever depends on the state is a product's left operand and stays in registers.
    """
    first_row, _, earlier, count, source, target = _segment(segments, tl.program_id(2))
    if (count == 0) | (earlier > 0):
        return
    DTYPE: tl.constexpr = v.dtype.element_ty
    head, token, dim = tl.program_id(1), tl.arange(0, LENGTH), tl.arange(0, PADDED)[None, :]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    place, inside = states + (head * KEY_DIM + dim) * VALUE_DIM + column, (dim < KEY_DIM) & (column < VALUE_DIM)
    held = tl.load(place + source * SLOT_VALUES, inside & _unless_zeros(dim, source), other=0.0)
    key_offsets = token[:, None] * (2 * KEY_HEADS * KEY_DIM) + dim
    square_offsets = token[:, None] * (HEADS * LENGTH) + token[None, :]
    value_offsets = token[None, :] * (HEADS * VALUE_DIM) + column
    first_count, first_target = _first_move(segments, tl.program_id(2))
    for move in range(tl.where(first_count < count, 2, 1)):
        end = tl.where(move == 0, first_count, count)
        for done in tl.range(move * first_count, end, LENGTH, num_stages=STAGES):
            present, own = token < end - done, (first_row + done) * HEADS + head
            own_queries = qk + ((first_row + done) * (2 * KEY_HEADS) + head // (HEADS // KEY_HEADS)) * KEY_DIM
            queries = tl.load(own_queries + key_offsets, present[:, None] & (dim < KEY_DIM), other=0.0)
            keys = tl.load(
                own_queries + KEY_HEADS * KEY_DIM + key_offsets, present[:, None] & (dim < KEY_DIM), other=0.0
            )
            values = tl.load(v + own * VALUE_DIM + value_offsets, present[None, :] & (column < VALUE_DIM), other=0.0)
            solution = tl.load(solved + own * LENGTH + square_offsets, present[:, None], other=0.0)
            overlap = tl.load(overlaps + own * LENGTH + square_offsets, present[:, None], other=0.0)
            sums = tl.load(logs + own + tl.minimum(token, end - done - 1) * HEADS)[None, :]

            rounded, since_start = held.to(DTYPE), tl.exp(sums)
            errors = values.to(tl.float32) - tl.dot(rounded, tl.trans(keys)) * since_start
            corrections = tl.dot(errors.to(DTYPE), tl.trans(solution))
            recalled = tl.dot(
                corrections.to(DTYPE), tl.trans(overlap), tl.dot(rounded, tl.trans(queries)) * since_start
            )
            tl.store(out + own * VALUE_DIM + value_offsets, recalled * SCALE, present[None, :] & (column < VALUE_DIM))
            total = tl.min(sums)
            held = tl.dot((corrections * tl.exp(total - sums)).to(DTYPE), keys, held * tl.exp(total))
        tl.store(place + tl.where(move == 0, first_target, target) * SLOT_VALUES, held, inside)


def gate(recalled: Tensor, qkvz: Tensor, gain: Tensor, eps: float, sigmoid: bool) -> Tensor:
    """[token, head * dim]: each head's RMSNorm, times SiLU of its gates, or their `sigmoid`."""
    tokens, heads, dim = recalled.shape
    out = qkvz.new_empty((tokens, heads * dim))
    padded = triton.next_power_of_2(dim)
    step = _PROGRAM_VALUES // padded
    constants = (qkvz.shape[1], heads, dim, padded, step, sigmoid)
    _gate[(-(-tokens // step), heads)](recalled, qkvz, gain, out, tokens, float(eps), *constants)
    return out


@triton.jit(do_not_specialize=["tokens"])
def _gate(
    recalled: tl.tensor,
    qkvz: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    STEP: tl.constexpr,
    SIGMOID: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * STEP + tl.arange(0, STEP)[:, None]
    dim = tl.arange(0, PADDED)[None, :]
    column = tl.program_id(1) * DIM + dim
    inside = (token < tokens) & (dim < DIM)
    x = tl.load(recalled + token * (HEADS * DIM) + column, inside, other=0.0).to(tl.float32)
    gates = tl.load(qkvz + token * WIDTH + (WIDTH - HEADS * DIM) + column, inside, other=0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, axis=1)[:, None] / DIM + eps) * tl.load(gain + dim, dim < DIM, other=0.0).to(tl.float32)
    tl.store(out + token * (HEADS * DIM) + column, (x if SIGMOID else x * gates) / (1.0 + tl.exp(-gates)), inside)
