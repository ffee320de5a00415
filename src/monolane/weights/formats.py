"""The forms in which the engine holds a matrix. Every published quantisation that loads maps onto one without loss."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["fp8", "int4"]
TILE_ROWS = 16  # of a tensor-core product, which is as wide
GROUPS = (128, 64, 32)
SCALE_BYTES = 4
MXFP4_BLOCK = 32  # the columns that share one of its scales


@dataclass(frozen=True)
class Format:
    """Codes of a few bits, and 32 bits of scale for each `group` columns of a row. 16-bit weights have no `Format`."""

    # An E4M3 value times the FP32 scale; (code - zero point) times it; or an E2M1 value times one of four E8M0 bytes.
    kind: Kind | Literal["mxfp4"]
    group: int  # 32, 64 or 128

    @classmethod
    def dividing(cls, kind: Kind, columns: int) -> "Format":
        """With the largest group that divides `columns`, or else the one that pads least."""
        return cls(kind, next((group for group in GROUPS if columns % group == 0), GROUPS[-1]))

    def __str__(self) -> str:
        return f"{self.kind} in groups of {self.group}"

    @property
    def bits(self) -> int:
        return 8 if self.kind == "fp8" else 4

    def cut_every(self, columns: int) -> "Format | None":
        """The format that holds each run of so many columns of these rows without loss, if one does."""
        if self.kind == "mxfp4":
            return None if columns % MXFP4_BLOCK else self
        return next((Format(self.kind, group) for group in GROUPS if group <= self.group and not columns % group), None)

    def row_bytes(self, columns: int) -> int:
        """A row is padded to whole groups."""
        return -(-columns // self.group) * (self.group * self.bits // 8 + SCALE_BYTES)


MXFP4 = Format("mxfp4", 128)  # only ever as published: nothing is quantised to it while loading
