"""A model that is not yet built: a dense one of the usual proportions, of which a token reads every weight."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from monolane.backends.capacity import GPU_WORKING_BYTES
from monolane.estimate.timing import WINDOW_COLUMNS, Arithmetic, SizedPhase

_WIDTH_PER_LAYER = 128  # usual in dense models: Llama-3.2-1B and Llama-3.1-8B have just this
_LAYER_SQUARES = 12  # a layer has about so many times its width squared in weights


@dataclass(frozen=True)
class Imagined:
    """A `Workload`."""

    params: float
    bits: float  # for each weight, with its share of any scales
    gpus: int
    max_positions = None  # nothing is known of its attention
    runnable = False

    @property
    def name(self) -> str:
        return f"{self.params / 1e9:g}B at {self.bits:g} bits"

    @property
    def caveat(self) -> str:
        return f"taken as dense, with {self._layers} layers and no KV cache"

    @property
    def weight_bytes_per_token(self) -> int:
        return round(self.params * self.bits / 8)

    def bytes_per_token(self, position: int) -> int:
        return self.weight_bytes_per_token

    def phases(self, position: int) -> Sequence[SizedPhase]:
        arithmetic: Arithmetic = "plain" if self.bits >= 16 else "fp8" if self.bits >= 8 else "int4"
        square_bytes = self.weight_bytes_per_token / (self._layers * _LAYER_SQUARES * self.gpus)

        def product(squares: float, input_widths: float, *, reduced: bool = False) -> SizedPhase:
            windows = max(1, input_widths * self._layers * _WIDTH_PER_LAYER / WINDOW_COLUMNS)  # too rough to round
            return SizedPhase({arithmetic: squares * square_bytes}, windows=windows, reduced=reduced and self.gpus > 1)

        qkv, attention, out = product(3, 1, reduced=True), SizedPhase(), product(1, 1 / self.gpus)
        gate_up, down = product(16 / 3, 1, reduced=True), product(8 / 3, 8 / 3 / self.gpus)
        return [qkv, attention, out, gate_up, down] * self._layers

    def memory_bytes(self, context: int) -> int:
        return round(self.weight_bytes_per_token / self.gpus) + GPU_WORKING_BYTES

    @property
    def _layers(self) -> int:
        return max(1, round(math.cbrt(self.params / (_LAYER_SQUARES * _WIDTH_PER_LAYER**2))))
