"""Products that read the matrices of `weights.tiles` where they lie, on Hopper. device/product.cuh is the kernel."""

import ctypes
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from monolane import fused
from monolane.fused import hopper
from monolane.fused.blocking import TOKEN_STEP, Blocking, Cut, Layout, best_cut, blockings, routed_blocking
from monolane.fused.hopper import Kernel, address


@dataclass(frozen=True)
class Tiles:
    memory: Tensor  # only its address counts
    layout: Layout
    size_bytes: int
    # Laneformer's lanes each have such a matrix, so many bytes apart, and an equal share of the rows of `x`.
    lanes: int = 1
    lane_bytes: int = 0


class Gate(NamedTuple):
    """SiLU of the gate times the up, which take turns in the matrix, eight rows at a time.

    With a `clamp`, the gate is at most that and the up within it, and the result is
    `gate * sigmoid(slope * gate) * (up + offset)`.
    """

    clamp: float = 0.0
    slope: float = 1.0
    offset: float = 0.0


@dataclass(frozen=True)
class Pieces:
    """The work of some experts. The output has a row for each pair of a token and an expert, sorted by expert."""

    experts: int
    pairs: int
    table: Tensor  # int32 [piece, 4], as `Piece` in the kernel
    members: Tensor  # int32: the pairs' tokens


class _Arguments(ctypes.Structure):
    _fields_ = hopper.fields(
        pointers="x x_scales matrix bias out pieces members partial_sums arrivals expert_bytes",
        integers="lanes tokens piece_count piece_tokens splits rows columns",
        floats="clamp slope offset",
    )


def multiply(
    x: Tensor,
    tiles: Tiles,
    bias: Tensor | None,
    gate: Gate | None = None,
    *,
    fp32: bool = False,
    cut: Cut | None = None,
) -> Tensor:
    """`x @ matrix.T + bias`, and then any gate."""
    layout, tokens, sms = tiles.layout, x.shape[0] // tiles.lanes, hopper.sm_count(x.device)
    cut = cut or best_cut(layout, tokens, max(1, sms // tiles.lanes))
    pieces = -(-tokens // cut.piece_tokens)
    out = x.new_empty((x.shape[0], layout.rows // 2 if gate else layout.rows), dtype=torch.float32 if fp32 else None)
    inputs = fused.rows.to_fp8(x.contiguous()) if cut.blocking.fp8_inputs else (x.contiguous(), None)
    addresses = map(address, (*inputs, tiles.memory, bias, out, None, None, *hopper.workspace(x.device)))
    sizes = (tiles.lanes, tokens, pieces, cut.piece_tokens, cut.splits, layout.rows, layout.columns)
    units = tiles.lanes * pieces * -(-layout.rows // cut.blocking.rows) * cut.splits
    launch = _launches(layout, x.dtype, gate, fp32, x.device)[cut.blocking]
    launch(min(units, sms), _Arguments(*addresses, tiles.lane_bytes, *sizes, *(gate or Gate())))
    return out


def multiply_routed(x: Tensor, tiles: Tiles, bias: Tensor | None, pieces: Pieces, gate: Gate | None = None) -> Tensor:
    """With a gate `x` has a row for each token, and without one a row for each pair."""
    layout, rows, members = tiles.layout, tiles.layout.rows // pieces.experts, pieces.members if gate else None
    out = x.new_empty((pieces.pairs, rows // 2 if gate else rows))
    addresses = map(address, (x, None, tiles.memory, bias, out, pieces.table, members, None, None))
    sizes = {"expert_bytes": tiles.size_bytes // pieces.experts, "piece_count": pieces.table.shape[0], "rows": rows}
    launch = hopper.load(kernel(layout, x.dtype, gate, False, True, routed_blocking(layout)), x.device)
    launch(
        hopper.sm_count(x.device), _Arguments(*addresses, **sizes, columns=layout.columns, **(gate or Gate())._asdict())
    )
    return out


@cache
def kernel(
    layout: Layout, dtype: torch.dtype, gate: Gate | None, fp32: bool, routed: bool, blocking: Blocking
) -> Kernel:
    spec: dict[str, int | str] = {
        "coding": f"Coding::{layout.coding.upper()}",
        "group": layout.group,
        "tile_rows": layout.tile_rows,
        "gate": f"Gate::{'NONE' if gate is None else 'CLAMPED' if gate.clamp else 'SILU'}",
        "fp32": fp32,
        "vectorised": not fp32 and layout.rows % (16 if gate else 8) == 0,
        "routed": routed,
    }
    widths = tuple(range(TOKEN_STEP, blocking.piece_tokens + 1, TOKEN_STEP))
    return Kernel("Product", tuple((spec | blocking._asdict()).items()), dtype, widths)


@cache
def _launches(
    layout: Layout, dtype: torch.dtype, gate: Gate | None, fp32: bool, device: torch.device
) -> dict[Blocking, hopper.Launch]:
    """All that any number of tokens may need, so that only a matrix's first product waits for the compiler."""
    return {each: hopper.load(kernel(layout, dtype, gate, fp32, False, each), device) for each in blockings(layout)}
