"""Kernels for rows that are sorted by expert. `owners` has each row's expert, and a bias is [expert, column]."""

import triton
import triton.language as tl
from torch import Tensor

from monolane.fused.products import Gate

_VALUES = 1024  # of one row, for each program: experts are narrow


def gate(gate_up: Tensor, bias: Tensor | None, owners: Tensor, turn: int, rule: Gate) -> Tensor:
    """The gate and the up take turns in each row, `turn` values at a time."""
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty((rows, width))
    constants = (bias is not None, *rule, turn, _VALUES)
    _gate[(rows, -(-width // _VALUES))](gate_up, gate_up if bias is None else bias, owners, out, width, *constants)
    return out


@triton.jit
def _gate(
    gate_up: tl.tensor,
    bias: tl.tensor,
    owners: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    BIAS: tl.constexpr,
    CLAMP: tl.constexpr,
    SLOPE: tl.constexpr,
    OFFSET: tl.constexpr,
    TURN: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * VALUES + tl.arange(0, VALUES)
    inside = column < width
    place = column // TURN * (2 * TURN) + column % TURN
    gates = tl.load(gate_up + 2 * row * width + place, inside, other=0.0).to(tl.float32)
    ups = tl.load(gate_up + 2 * row * width + place + TURN, inside, other=0.0).to(tl.float32)
    if BIAS:
        own = bias + 2 * tl.load(owners + row) * width + place
        gates += tl.load(own, inside, other=0.0).to(tl.float32)
        ups += tl.load(own + TURN, inside, other=0.0).to(tl.float32)
    if CLAMP == 0:
        gated = gates / (1.0 + tl.exp(-gates)) * ups
    else:
        gates = tl.where(gates > CLAMP, CLAMP, gates)  # unlike a minimum, this keeps a NaN
        ups = tl.where(ups > CLAMP, CLAMP, tl.where(ups < -CLAMP, -CLAMP, ups))
        gated = gates / (1.0 + tl.exp(-SLOPE * gates)) * (ups + OFFSET)
    tl.store(out + row * width + column, gated, inside)


def combine(rows: Tensor, bias: Tensor | None, owners: Tensor, places: Tensor, shares: Tensor) -> Tensor:
    """For each token, the sum of the rows at its `places`, biased, times its `shares`. Both are [token, chosen]."""
    (tokens, chosen), width = places.shape, rows.shape[1]
    out = rows.new_empty((tokens, width))
    tensors = (rows, rows if bias is None else bias, owners, places, shares, out)
    _combine[(tokens, -(-width // _VALUES))](*tensors, width, bias is not None, chosen, _VALUES)
    return out


@triton.jit
def _combine(
    rows: tl.tensor,
    bias: tl.tensor,
    owners: tl.tensor,
    places: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    BIAS: tl.constexpr,
    CHOSEN: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * VALUES + tl.arange(0, VALUES)
    inside = column < width
    total = tl.full((VALUES,), 0.0, tl.float32)
    for rank in tl.static_range(CHOSEN):
        row = tl.load(places + token * CHOSEN + rank)
        values = tl.load(rows + row * width + column, inside, other=0.0).to(tl.float32)
        if BIAS:
            values += tl.load(bias + tl.load(owners + row) * width + column, inside, other=0.0).to(tl.float32)
        total += values * tl.load(shares + token * CHOSEN + rank)
    tl.store(out + token * width + column, total, inside)
