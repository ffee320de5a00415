"""The stream that every block reads through a norm, and adds to."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from monolane import fused
from monolane.weights.parameters import rms_norm

Tapped = Literal["input", "streams", "mean"]
"""What a drafter reads after a stage: the next block's input or, after a connection, all streams or their mean."""


@dataclass(frozen=True)
class ShardSum:
    """How the outputs of a block's shards join their residuals. Under tensor parallelism all add the same sum."""

    own: float = 1.0  # the factor on a shard's own output
    now: bool = False  # it adds the others' outputs of this block
    delay: int = 0  # if not 0, it adds the others' outputs of the block that came so many blocks earlier
    kept: bool = False  # a later block adds this one's outputs, without the factor


@dataclass(frozen=True)
class Streams:
    """A residual of several streams, and how the next block's output is to join them. All are FP32."""

    values: Tensor  # [token, stream, hidden]
    write: Tensor | None = None  # [token, stream]: the factor on that output. None if no such block follows
    carry: Tensor | None = None  # [token, old stream, new stream]. None leaves each stream as it is


class Residual:
    """FP32 [tokens, hidden]. An update waits for the next reader, since a norm can add it on its own pass.

    With `streams`, the values are only the next block's input, and its output is meant for those.
    """

    def __init__(self, values: Tensor, streams: Streams | None = None) -> None:
        self._values = values.contiguous()
        self._update: Tensor | None = None
        self._streams = streams
        self._output: Tensor | None = None

    def add(self, update: Tensor) -> None:
        if self._streams:
            self._output = update
            return
        self.total()
        self._update = update

    def streams(self, count: int) -> Tensor:
        """[token, stream, hidden], joined by the last block's output. They start as copies of the embedding."""
        if (streams := self._streams) is None:
            return self.total()[:, None].expand(-1, count, -1)
        write, carry, output = streams.write, streams.carry, self._output
        if write is not None and carry is not None and output is not None and fused.takes(output):
            return fused.streams.join(streams.values.contiguous(), write, carry, output.contiguous())
        values = streams.values if streams.carry is None else streams.carry.mT @ streams.values
        if streams.write is None or self._output is None:
            return values
        return torch.addcmul(values, streams.write[:, :, None], self._output[:, None])

    def join(self, count: int) -> None:
        """Joins the last block's output to the streams now. The next one's is then left `unjoined`."""
        self._streams, self._output = Streams(self.streams(count).contiguous()), None

    def normalized_streams(self, count: int, gains: Tensor, eps: float) -> Tensor:
        """Joins the last block's output, and returns each stream through its own norm, side by side."""
        if fused.takes(gains) and (streams := self._streams) and streams.carry is None:
            output, self._streams, self._output = self._output, Streams(streams.values), None
            return fused.gated_streams.join_and_normalize(streams.values, streams.write, output, gains, eps)
        self.join(count)
        values = self.streams(count)
        return torch.nn.functional.rms_norm(values, values.shape[2:], eps=eps).flatten(1).mul_(gains).to(gains.dtype)

    @property
    def unjoined(self) -> Tensor:
        assert self._output is not None, "the last block has left its output for this one"
        return self._output

    def tap(self, tapped: Tapped, dtype: torch.dtype) -> Tensor:
        """A copy, for a drafter."""
        if tapped == "input":
            return self.total().to(dtype, copy=True)
        assert self._streams, "a connection has made this residual"
        values = self._streams.values
        return (values.mean(dim=1) if tapped == "mean" else values).to(dtype, copy=True)

    def total(self) -> Tensor:
        if self._update is not None:
            self._values += self._update
            self._update = None
        return self._values

    def rounded(self, dtype: torch.dtype) -> Tensor:
        """For a block that has no norm."""
        return self.total().to(dtype)

    def normalized(self, gain: Tensor | None, eps: float) -> Tensor:
        """A block without a norm follows a connection that has normalised and rounded its input."""
        if gain is None:
            return self._values
        if not fused.takes(gain):
            return rms_norm(self.total(), gain, eps)
        update, self._update = self._update, None
        return fused.rows.add_and_normalize(self._values, update, gain, eps)
