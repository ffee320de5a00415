"""A model that the engine has no blocks for: only the sizes of what a token reads, phase by phase."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from monolane.backends.capacity import GPU_WORKING_BYTES
from monolane.errors import MonolaneError
from monolane.estimate.storage import PLAIN, Storage
from monolane.estimate.timing import WINDOW_COLUMNS, Arithmetic, SizedPhase

_CACHED_VALUE_BYTES = 2
_WIDTH_PER_LAYER = 128  # usual in dense models: Llama-3.2-1B and Llama-3.1-8B have just this
_LAYER_SQUARES = 12  # a layer has about so many times its width squared in weights
_LAYER_SHARES = (3, 0, 1, 16 / 3, 8 / 3)  # of those squares: QKV, attention, output, gate and up, down
_INPUT_WIDTHS = (1, 0, 1, 1, 8 / 3)  # of the same


@dataclass(frozen=True)
class Weight:
    values: float
    storage: Storage = PLAIN
    read: tuple[int, int] = (1, 1)  # a token reads so many values out of every so many
    replicated: bool = False  # every GPU has all of it, and not a slice
    columns: float = 0  # of a matrix

    @property
    def held_bytes(self) -> float:
        return self.values * self.storage.bits / 8

    @property
    def read_bytes(self) -> float:
        return self.held_bytes * self.read[0] / self.read[1]


@dataclass(frozen=True)
class Cache:
    """Of a single KV head, so every GPU has all of it."""

    values: int  # in an entry
    stride: int = 1  # tokens for each entry
    most_read: float = math.inf
    most_held: float = math.inf

    def held_bytes(self, position: int) -> float:
        return min(position // self.stride, self.most_held) * self.values * _CACHED_VALUE_BYTES

    def read_bytes(self, position: int) -> float:
        return min(self.held_bytes(position), self.most_read * self.values * _CACHED_VALUE_BYTES)


@dataclass(frozen=True)
class Step:
    """A `SizedPhase`, before the position and the number of GPUs are known."""

    weights: Sequence[Weight] = ()
    caches: Sequence[Cache] = ()
    routed: bool = False
    summed: bool = False  # each GPU has a part of its output, so the next step waits for an all-reduce


@dataclass(frozen=True, eq=False)
class Sketch:
    """A `Workload`. The engine holds its weights in no form, so they count as stored."""

    name: str
    gpus: int
    steps: Sequence[Step]
    heads: int | None  # which the GPUs divide among them
    max_positions: int | None  # None if nothing is known of its attention
    caveat: str
    runnable = False

    @cached_property
    def weight_bytes_per_token(self) -> int:
        return round(sum(weight.read_bytes for step in self.steps for weight in step.weights))

    def bytes_per_token(self, position: int) -> int:
        cached_bytes = sum(cache.read_bytes(position) for step in self.steps for cache in step.caches)
        return self.weight_bytes_per_token + round(cached_bytes)

    def phases(self, position: int) -> Sequence[SizedPhase]:
        phases, summed = [], self.steps[-1].summed
        for step in self.steps:
            sizes = defaultdict[Arithmetic, float](float)
            sizes["plain"] = sum(cache.read_bytes(position) for cache in step.caches)
            for weight in step.weights:
                sizes[weight.storage.arithmetic] += weight.read_bytes * self._share(weight)
            columns = max((weight.columns for weight in step.weights), default=0) / (self.gpus if step.summed else 1)
            windows = max(1, columns / WINDOW_COLUMNS)  # not rounded, since a sketch's sizes are rough
            phases.append(SizedPhase(sizes, routed=step.routed, windows=windows, reduced=summed and self.gpus > 1))
            summed = step.summed
        return phases

    def memory_bytes(self, context: int) -> int:
        weight_bytes = sum(weight.held_bytes * self._share(weight) for step in self.steps for weight in step.weights)
        cached_bytes = sum(cache.held_bytes(context) for step in self.steps for cache in step.caches)
        return round(weight_bytes + cached_bytes) + GPU_WORKING_BYTES

    def _share(self, weight: Weight) -> float:
        if self.heads is not None and self.heads % self.gpus:
            raise MonolaneError(f"{self.gpus} GPUs do not divide the model's {self.heads} attention heads")
        return 1 if weight.replicated else 1 / self.gpus


def imagined(params: float, bits: float, gpus: int) -> Sketch:
    """A dense model of the usual proportions, of which a token reads every weight."""
    layers = max(1, round(math.cbrt(params / (_LAYER_SQUARES * _WIDTH_PER_LAYER**2))))
    storage = Storage("plain" if bits >= 16 else "fp8" if bits >= 8 else "int4", bits)
    qkv, attention, out, gate_up, down = (
        [Weight(params / layers * share / _LAYER_SQUARES, storage, columns=widths * layers * _WIDTH_PER_LAYER)]
        for share, widths in zip(_LAYER_SHARES, _INPUT_WIDTHS, strict=True)
    )
    layer = [Step(qkv), Step(attention), Step(out, summed=True), Step(gate_up), Step(down, summed=True)]
    name = f"{params / 1e9:g}B at {bits:g} bits"
    return Sketch(name, gpus, layer * layers, None, None, f"taken as dense, with {layers} layers and no KV cache")
