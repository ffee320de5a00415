"""DFlash 2's convolutions, which stand before and after each of its blocks."""

from dataclasses import dataclass

from monolane.blocks.block import DraftsOnly, Fields, Layout, Phase, Replicated
from monolane.weights.parameters import Parameter


@dataclass(frozen=True)
class ConvOut(Replicated, DraftsOnly):
    """DFlash 2 convolves a block's output over the rows of the draft, before that joins the residual."""

    header = "blocks/draft_conv.cuh"

    hidden: int
    taps: int
    group: int  # the channels that share the part of the kernel that depends on the input

    def parameters(self) -> dict[str, Parameter]:
        """The fixed part of the kernel is [in or out, tap, channel]."""
        return {"base": Parameter({"base": 2 * self.taps * self.hidden})}

    def phases(self, position: int) -> list[Phase]:
        return [Phase()]

    def spec(self, layout: Layout) -> Fields:
        return {"conv": {"base": layout.offset("base"), "taps": self.taps, "group": self.group}}


@dataclass(frozen=True)
class ConvIn(ConvOut):
    """It convolves the block's normalised input too, from which it first makes the rest of both kernels."""

    eps: float

    def held_words(self) -> int:
        return 2 * self.taps * self.hidden // self.group

    def parameters(self) -> dict[str, Parameter]:
        kernel = Parameter({"kernel": self.held_words()}, self.hidden)
        return super().parameters() | {"norm": Parameter({"norm": self.hidden}), "kernel": kernel}

    def phases(self, position: int) -> list[Phase]:
        return [Phase(("kernel",)), Phase()]

    def spec(self, layout: Layout) -> Fields:
        return {**super().spec(layout), "kernel": layout.projection("kernel", self.eps)}
