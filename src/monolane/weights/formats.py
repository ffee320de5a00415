"""The forms in which the engine holds a matrix. Every published quantisation that loads maps onto one without loss."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Kind = Literal["fp8", "int4", "nvfp4"]
"""What a matrix can be quantised to while it loads."""

Coding = Literal["fp8", "int8", "int4", "mxfp4", "nvfp4"]

TILE_ROWS = 16  # of a tensor-core product, which is as wide
GROUPS = (128, 64, 32)
SCALE_BYTES = 4
_BF16_BYTES = 2
MXFP4_BLOCK = 32  # the columns that share one of its scales
NVFP4_BLOCK = 16
NVFP4_FACTOR_ROWS = 4  # the rows of a tile that share one copy of their tensor's factor


@dataclass(frozen=True)
class Format:
    """Codes of a few bits, and scales for each `group` columns of a row. 16-bit weights have no `Format`.

    fp8          an E4M3 value times the group's FP32 scale
    int8, int4   (code - zero point) times the group's FP32 scale. If `symmetric`, (code - 8) times a BF16 scale
    mxfp4        an E2M1 value times its block's power of two
    nvfp4        an E2M1 value times its block's 8-bit float, times its tensor's FP32 factor
    """

    kind: Coding
    group: int  # 32, 64 or 128
    symmetric: bool = False  # see `SYMMETRIC_INT4`

    @classmethod
    def dividing(cls, kind: Coding, columns: int) -> "Format":
        """With the largest group that divides `columns`, or else the one that pads least."""
        if kind in ("mxfp4", "nvfp4"):
            return cls(kind, GROUPS[0])
        return cls(kind, next((group for group in GROUPS if columns % group == 0), GROUPS[-1]))

    def __str__(self) -> str:
        return self.kind if self.block else f"{self.kind} in groups of {self.group}"

    @property
    def coding(self) -> str:
        """Its name in the kernels."""
        return f"symmetric_{self.kind}" if self.symmetric else self.kind

    @property
    def needs_full_tiles(self) -> bool:
        """Whether the scales of a shorter tile would not be whole vecs of 16 bytes."""
        return self.kind == "nvfp4" or self.symmetric

    @property
    def bits(self) -> int:
        return 8 if self.kind in ("fp8", "int8") else 4

    @property
    def block(self) -> int | None:
        """The columns that share an 8-bit scale, in the formats that have such."""
        return {"mxfp4": MXFP4_BLOCK, "nvfp4": NVFP4_BLOCK}.get(self.kind)

    @property
    def has_zero_points(self) -> bool:
        return self.kind in ("int8", "int4")

    def cut_every(self, columns: int) -> "Format | None":
        """The format that holds each run of so many columns of these rows without loss, if one does."""
        if self.block or self.symmetric:
            return None if columns % (self.block or self.group) else self
        return next((Format(self.kind, group) for group in GROUPS if group <= self.group and not columns % group), None)

    def row_bytes(self, columns: int) -> int:
        """A row is padded to whole groups."""
        scale_bytes = self.group // self.block if self.block else _BF16_BYTES if self.symmetric else SCALE_BYTES
        factor_bytes = SCALE_BYTES // NVFP4_FACTOR_ROWS if self.kind == "nvfp4" else 0
        return -(-columns // self.group) * (self.group * self.bits // 8 + scale_bytes + factor_bytes)


MXFP4 = Format("mxfp4", 128)
NVFP4 = Format("nvfp4", 128)
# As Kimi's experts are published. In groups this small, FP32 scales with zero points would add a ninth to the bytes
# and a quarter to the work of unpacking.
SYMMETRIC_INT4 = Format("int4", 32, symmetric=True)
SYMMETRIC_ZERO = 8


def common_format(formats: Iterable[Format | None]) -> Format | None:
    """The smallest format that holds rows of all these without loss. Where there is none, 16 bits must."""
    distinct = set(formats)
    packed = [format for format in distinct if format]
    kinds = {format.kind for format in packed}
    if len(packed) < len(distinct) or not (len(kinds) == 1 or kinds == {"int8", "int4"}):
        return None
    kind, group = max(packed, key=lambda format: format.bits).kind, min(format.group for format in packed)
    return Format(kind, group, all(format.symmetric for format in packed))
