"""The stream that every block reads through a norm, and adds to."""

from dataclasses import dataclass

from torch import Tensor

from monolane import fused
from monolane.weights.parameters import rms_norm


@dataclass(frozen=True)
class ShardSum:
    """How the outputs of a block's shards join their residuals. Under tensor parallelism all add the same sum."""

    own: float = 1.0  # the factor on a shard's own output
    now: bool = False  # it adds the others' outputs of this block
    delay: int = 0  # if not 0, it adds the others' outputs of the block that came so many blocks earlier
    kept: bool = False  # a later block adds this one's outputs, without the factor


class Residual:
    """FP32 [tokens, hidden]. An update waits for the next reader, since a norm can add it on its own pass."""

    def __init__(self, values: Tensor) -> None:
        self._values = values.contiguous()
        self._update: Tensor | None = None

    def add(self, update: Tensor) -> None:
        self.total()
        self._update = update

    def total(self) -> Tensor:
        if self._update is not None:
            self._values += self._update
            self._update = None
        return self._values

    def normalized(self, gain: Tensor, eps: float) -> Tensor:
        if not fused.takes(gain):
            return rms_norm(self.total(), gain, eps)
        update, self._update = self._update, None
        return fused.rows.add_and_normalize(self._values, update, gain, eps)
