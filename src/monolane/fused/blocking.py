"""How `products` deals a product to the SMs."""

from functools import cache, lru_cache
from typing import NamedTuple

PIECE_TOKENS = 160  # the most of one expert's that a block multiplies at a time
TOKEN_STEP = 16  # a piece costs what the next multiple of this does
FP8_GROUP = 128
_FP8_TOKENS = 128  # up to here a product waits for its weights, so FP8 inputs would gain nothing
_FP8_TOKEN_STEP = 64
_PANEL_COLUMNS = 64
_MOST_SPLITS = 16
_BITS = {"plain": 16, "fp8": 8, "int8": 8, "int4": 4, "symmetric_int4": 4, "mxfp4": 4, "nvfp4": 4}


class Layout(NamedTuple):
    """Of a matrix, or of the experts' matrices one below another."""

    rows: int
    columns: int
    tile_rows: int
    coding: str = "plain"
    group: int = _PANEL_COLUMNS  # the columns that share a record of scales
    fp8_inputs: bool = False  # a product of many tokens rounds them to FP8 too

    @property
    def takes_fp8(self) -> bool:
        return self.coding == "fp8" and self.group == FP8_GROUP and self.columns % self.group == 0

    @property
    def padded_columns(self) -> int:
        return self.columns if self.coding == "plain" else -(-self.columns // self.group) * self.group

    @property
    def suits(self) -> bool:
        return self.padded_columns % _PANEL_COLUMNS == 0


class Blocking(NamedTuple):
    """One block's share of a product. See `ProductSpec`."""

    consumers: int
    row_tiles: int
    piece_tokens: int
    step: int
    fp8_inputs: bool = False

    @property
    def rows(self) -> int:
        return 64 * self.consumers * self.row_tiles


class Cut(NamedTuple):
    """The tokens are cut into pieces of this length, and the columns into so many splits."""

    blocking: Blocking
    piece_tokens: int
    splits: int = 1


def routed_blocking(layout: Layout) -> Blocking:
    return blockings(layout)[0]._replace(piece_tokens=PIECE_TOKENS)


@cache
def blockings(layout: Layout) -> tuple[Blocking, ...]:
    """The tallest first."""
    step = 64 if layout.coding == "plain" or layout.padded_columns % 128 else 128
    usual = Blocking(2, 2, 128, step), Blocking(3, 1, 128, step), Blocking(2, 1, 128, step)
    return (*usual, usual[0]._replace(fp8_inputs=True)) if layout.fp8_inputs else usual


@lru_cache(maxsize=4096)
def best_cut(layout: Layout, tokens: int, sms: int) -> Cut:
    """The cut that an estimate finds fastest."""
    cuts = []
    for blocking in blockings(layout):
        if blocking.fp8_inputs != (layout.fp8_inputs and tokens > _FP8_TOKENS):
            continue
        row_blocks = -(-layout.rows // blocking.rows)
        step = _FP8_TOKEN_STEP if blocking.fp8_inputs else TOKEN_STEP
        for width in range(step, blocking.piece_tokens + 1, step):
            units = row_blocks * -(-tokens // width)
            most_splits = max(1, min(2 * sms // units, layout.padded_columns // blocking.step, _MOST_SPLITS))
            cuts += [Cut(blocking, width, splits) for splits in range(1, most_splits + 1)]
    return min(cuts, key=lambda cut: _cycles(layout, tokens, sms, cut))


def _cycles(layout: Layout, tokens: int, sms: int, cut: Cut) -> float:
    """An SM's clock cycles. The rates are from timing many cuts of matrices of several shapes on an H200."""
    rows, width = cut.blocking.rows, cut.piece_tokens
    units = -(-layout.rows // rows) * -(-tokens // width) * cut.splits
    waves = -(-units // sms)
    each_column = 2.5 + rows * (0.019 if layout.coding == "plain" else 0.029) + rows * width / 3700
    multiplying = waves * (each_column * layout.columns / cut.splits + 1500)
    streaming = layout.rows * layout.columns * _BITS[layout.coding] / 8 / (18 * sms)
    joining = 0 if cut.splits == 1 else waves * (2600 + (2 + cut.splits) * rows * width / 14)
    return float((multiplying**4 + streaming**4) ** 0.25 + joining)
