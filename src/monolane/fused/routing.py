"""From a router's logits to the work of `products.multiply_routed` and back, with no sort and no wait for the host.

A pair is a token and one of its experts. The experts' products have a row for each pair, sorted by expert.
"""

from dataclasses import dataclass
from typing import Protocol

import triton
import triton.language as tl
from torch import Tensor

from monolane.fused.blocking import PIECE_TOKENS, TOKEN_STEP
from monolane.fused.products import Pieces

_PROGRAM_PIECES = 8
_PROGRAM_COLUMNS = 1024
_COUNTER_STRIDE = tl.constexpr(32)  # each counter has a cache line, since atomics on one line take turns
_LEAST = tl.constexpr(-(1 << 31))
_LEAST_TOTAL = tl.constexpr(1e-20)  # as in `Router`


@dataclass(frozen=True)
class Routes:
    experts: Tensor  # int32 [token, rank]
    shares: Tensor  # FP32 [token, rank]
    places: Tensor  # int32 [token, rank], among the expert's pairs. They differ between runs, which changes no result
    first_rows: Tensor  # int32 [expert]
    pieces: Pieces


class Rule(Protocol):
    """The fields of `blocks.router.Router`."""

    @property
    def count(self) -> int: ...
    @property
    def chosen(self) -> int: ...
    @property
    def stored(self) -> int: ...
    @property
    def scoring(self) -> str: ...
    @property
    def normalised(self) -> bool: ...
    @property
    def scale(self) -> float: ...
    @property
    def groups(self) -> int: ...
    @property
    def chosen_groups(self) -> int: ...


def route(
    logits: Tensor, ids: Tensor, positions: Tensor, rule: Rule, bias: Tensor | None, listed: Tensor | None, shared: bool
) -> Routes:
    """Chooses as `Router.route` does, with its selection `bias` or its table of the experts `listed` for each token id.

    `logits` is FP32 [token, expert]. With `shared`, every token also takes the expert after the stored ones, whose
    share is the sigmoid of one more logit if there is one. A token at a negative position is padding.
    """
    tokens, held, taken = len(logits), rule.stored + shared, rule.chosen + shared
    counts = positions.new_zeros(held * _COUNTER_STRIDE.value)
    experts, places, members = (counts.new_empty(shape) for shape in ((tokens, taken), (tokens, taken), (held, tokens)))
    shares = logits.new_empty((tokens, taken))
    _choose[(tokens,)](
        *(logits, ids, positions, bias, listed, experts, shares, places, members, counts),
        *(logits.shape[1], rule.count, rule.chosen, rule.stored, shared),
        *(rule.scoring, rule.normalised, float(rule.scale), rule.groups, rule.chosen_groups),
        *map(triton.next_power_of_2, (rule.count, taken, rule.groups)),
        num_warps=1,
    )

    # The host does not know how many pieces there are, so there is room for the most.
    most = tokens * taken // PIECE_TOKENS + min(tokens * taken, held)
    table, first_rows = counts.new_empty((most, 4)), counts.new_empty(held)
    constants = (held, triton.next_power_of_2(held), PIECE_TOKENS, TOKEN_STEP, _PROGRAM_PIECES)
    _cut[(-(-most // _PROGRAM_PIECES),)](counts, table, first_rows, tokens, most, *constants)
    return Routes(experts, shares, places, first_rows, Pieces(held, tokens * taken, table, members))


@triton.jit
def _choose(
    logits: tl.tensor,
    ids: tl.tensor,
    positions: tl.tensor,
    bias: tl.tensor | None,
    table: tl.tensor | None,
    experts: tl.tensor,
    shares: tl.tensor,
    places: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    LOGITS: tl.constexpr,
    COUNT: tl.constexpr,
    CHOSEN: tl.constexpr,
    STORED: tl.constexpr,
    SHARED: tl.constexpr,
    SCORING: tl.constexpr,
    NORMALISED: tl.constexpr,
    SCALE: tl.constexpr,
    GROUPS: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
    PADDED: tl.constexpr,
    RANKS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
) -> None:
    TAKEN: tl.constexpr = CHOSEN + SHARED
    token, tokens = tl.program_id(0), tl.num_programs(0)
    logits += token * LOGITS
    number, rank = tl.arange(0, PADDED), tl.arange(0, RANKS)
    listed = rank < tl.where(tl.load(positions + token) >= 0, CHOSEN, 0)
    scores = _scores(tl.load(logits + number, number < COUNT, other=-float("inf")), SCORING)
    if table is not None:
        expert = tl.load(table + tl.load(ids + token) * CHOSEN + rank, listed, other=0)
        expert = tl.where(rank < CHOSEN, expert, COUNT)
    else:
        biased = scores if bias is None else scores + tl.load(bias + number, number < COUNT, other=0.0)
        keys = _keys(biased, number < COUNT)
        if GROUPS > 1:
            keys = tl.where(_in_best_groups(biased, COUNT, GROUPS, CHOSEN_GROUPS, PADDED_GROUPS), keys, _LEAST)
        expert = tl.full((RANKS,), COUNT, tl.int32)
        for index in range(CHOSEN):
            best = tl.min(tl.where(keys == tl.max(keys, 0), number, PADDED), 0)
            keys = tl.where(number == best, _LEAST, keys)
            expert = tl.where(rank == index, best, expert)

    own = tl.load(logits + expert, expert < LOGITS, other=0.0)
    if SCORING == "softmax":
        peak = tl.max(scores, 0)
        weights = tl.where(rank < CHOSEN, tl.exp(own - peak), 0.0)
        weights /= tl.sum(weights, 0) if NORMALISED else tl.sum(tl.exp(scores - peak), 0)
    else:
        weights = tl.where(rank < CHOSEN, _scores(own, SCORING), 0.0)
        weights *= SCALE / (tl.sum(weights, 0) + _LEAST_TOTAL) if NORMALISED else SCALE
    if STORED < COUNT:
        expert = tl.where(rank < CHOSEN, expert % (STORED // CHOSEN) + rank * (STORED // CHOSEN), STORED)
    place = tl.atomic_add(counts + expert * _COUNTER_STRIDE, 1, listed, sem="relaxed")
    place = tl.where(listed, place, tl.where(rank < CHOSEN, 0, token))
    pair = token * TAKEN + rank
    shared_share = 1.0 / (1.0 + tl.exp(-own)) if LOGITS > COUNT else 1.0
    tl.store(experts + pair, expert, rank < TAKEN)
    tl.store(shares + pair, tl.where(rank < CHOSEN, weights, shared_share), rank < TAKEN)
    tl.store(places + pair, place, rank < TAKEN)
    tl.store(members + expert * tokens + place, token, listed | (rank >= CHOSEN) & (rank < TAKEN))
    if SHARED:
        tl.store(counts + STORED * _COUNTER_STRIDE, tokens, token == 0)


@triton.jit
def _scores(logits: tl.tensor, SCORING: tl.constexpr) -> tl.tensor:
    """A softmax keeps the order of the logits, so they stand for its scores."""
    scores = logits
    if SCORING == "sigmoid":
        scores = 1.0 / (1.0 + tl.exp(-logits))
    elif SCORING == "sqrt_softplus":
        small = tl.exp(-tl.abs(logits))  # added to 1 it would lose its last bits, so the least go by their series
        logarithm = tl.where(small < 1e-3, small * (1.0 - 0.5 * small), tl.log(1.0 + small))
        scores = tl.sqrt(tl.where(logits > 0, logits, 0.0) + logarithm)
    return scores


@triton.jit
def _keys(values: tl.tensor, exist: tl.tensor) -> tl.tensor:
    """Integers in the same order. So even NaNs give different experts, and nothing is written out of bounds."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(exist, tl.where(bits < 0, -(bits & 0x7FFF_FFFF), bits), _LEAST)


@triton.jit
def _in_best_groups(
    scores: tl.tensor, COUNT: tl.constexpr, GROUPS: tl.constexpr, CHOSEN: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    """For each expert, whether its group is one of those whose two best scores have the highest sums."""
    number, group = tl.arange(0, scores.shape[0])[None, :], tl.arange(0, PADDED)
    member = (number // (COUNT // GROUPS) == group[:, None]) & (number < COUNT)
    own = tl.where(member, scores[None, :], -float("inf"))
    best = tl.max(own, 1)
    leader = tl.min(tl.where(own == best[:, None], number, COUNT), 1)
    keys = _keys(best + tl.max(tl.where(number == leader[:, None], -float("inf"), own), 1), group < GROUPS)
    ahead = (keys[None, :] > keys[:, None]) | (keys[None, :] == keys[:, None]) & (group[None, :] < group[:, None])
    kept = tl.sum(ahead.to(tl.int32), 1) < CHOSEN
    return tl.sum((member & kept[:, None]).to(tl.int32), 0) > 0


@triton.jit(do_not_specialize=["tokens", "most"])
def _cut(
    counts: tl.tensor,
    table: tl.tensor,
    first_rows: tl.tensor,
    tokens: tl.tensor,
    most: tl.tensor,
    HELD: tl.constexpr,
    PADDED: tl.constexpr,
    LONGEST: tl.constexpr,
    STEP: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    """Cuts each expert's pairs into the fewest pieces, of about the same length."""
    piece, number = tl.program_id(0) * PIECES + tl.arange(0, PIECES), tl.arange(0, PADDED)
    pairs = tl.load(counts + number * _COUNTER_STRIDE, number < HELD, other=0)
    pieces = (pairs + LONGEST - 1) // LONGEST
    earlier = tl.cumsum(pieces, 0)[None, :] <= piece[:, None]
    expert = tl.sum(earlier.to(tl.int32), 1)
    own_pairs = tl.load(counts + expert * _COUNTER_STRIDE, expert < HELD, other=0)
    steps = tl.maximum((own_pairs + LONGEST - 1) // LONGEST, 1) * STEP
    length = (own_pairs + steps - 1) // steps * STEP
    first = (piece - tl.sum(tl.where(earlier, pieces[None, :], 0), 1)) * length
    tl.store(table + piece * 4, expert, piece < most)
    tl.store(table + piece * 4 + 1, tl.sum(tl.where(earlier, pairs[None, :], 0), 1) + first, piece < most)
    tl.store(table + piece * 4 + 2, tl.minimum(own_pairs - first, length), piece < most)
    tl.store(table + piece * 4 + 3, expert * tokens + first, piece < most)
    if tl.program_id(0) == 0:
        tl.store(first_rows + number, tl.cumsum(pairs, 0) - pairs, number < HELD)


def combine(rows: Tensor, routes: Routes) -> Tensor:
    """For each token, the sum of its pairs' rows times their shares, in the order of their ranks."""
    (tokens, taken), width = routes.shares.shape, rows.shape[1]
    out = rows.new_empty((tokens, width))
    tensors = (rows, routes.experts, routes.places, routes.first_rows, routes.shares, out)
    _combine[(tokens, -(-width // _PROGRAM_COLUMNS))](*tensors, width, taken, _PROGRAM_COLUMNS)
    return out


@triton.jit
def _combine(
    rows: tl.tensor,
    experts: tl.tensor,
    places: tl.tensor,
    first_rows: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TAKEN: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.full((COLUMNS,), 0.0, tl.float32)
    for rank in tl.static_range(TAKEN):
        pair = token * TAKEN + rank
        row = tl.load(first_rows + tl.load(experts + pair)) + tl.load(places + pair)
        values = tl.load(rows + row.to(tl.int64) * WIDTH + column, column < WIDTH, other=0.0)
        total += values.to(tl.float32) * tl.load(shares + pair)
    tl.store(out + token * WIDTH + column, total, column < WIDTH)
