"""How a checkpoint stores its matrices, as far as its config tells."""

import math

from monolane.checkpoint.schemes import Schemes
from monolane.weights.formats import MXFP4, MXFP4_BLOCK

_SCALE_BITS = 16  # some store 32, but only for blocks and whole rows, where it hardly counts
_BLOCK_SCALE_BITS = 8


def stored_bits(schemes: Schemes, module: str, columns: int) -> float | None:
    """For each weight of a matrix, with its share of the scales. None if the matrix was not quantised."""
    if schemes.method == "mxfp4":
        return None if schemes.skips(module) else MXFP4.bits + _BLOCK_SCALE_BITS / MXFP4_BLOCK
    scheme = schemes.expected(module)
    if scheme is None:
        return None
    format, block = scheme.format(columns), (scheme.block_rows or math.inf) * (scheme.block_columns or columns)
    has_zeros = scheme.zero_points or scheme.packing.startswith("gptq")  # which stores them even if they are constant
    scale_bits = _BLOCK_SCALE_BITS if format.block else _SCALE_BITS + format.bits * has_zeros
    return format.bits + scale_bits / block
