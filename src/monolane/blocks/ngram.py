"""Qwen4's n-gram layer, as two blocks: one looks up an embedding of the last tokens, and one adds it to the streams."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor
from torch.nn.functional import pad, rms_norm, silu

from monolane.blocks.block import Batch, Block, Fields, Layout, Phase, Replicated
from monolane.blocks.compressor import entries_spec
from monolane.blocks.connections import STREAMS
from monolane.blocks.residual import Residual, Streams
from monolane.memory.kinds import VEC_VALUES, Paged
from monolane.weights.codes import FP8, e2m1_weights, nibbles
from monolane.weights.cuts import Cut, Cuts, Partition
from monolane.weights.formats import NVFP4_BLOCK
from monolane.weights.parameters import Parameter, Weights

MAX_NGRAM, MAX_HASHES = 8, 64  # as in ngram_embedding.cuh
_LEAST_AGREEMENT = 1e-6  # under the gate's square root


@dataclass(frozen=True)
class NgramEmbedding(Block):
    """A row of its table for each of `heads` hashes of the last two tokens, as many of the last three, and so on.

    Its output joins no stream, and is the next block's input. Shards divide the table's rows.
    """

    header = "blocks/ngram_embedding.cuh"

    heads: int
    dim: int  # of a row
    multipliers: tuple[int, ...]  # for each token of the longest n-gram, the newest first
    ends: tuple[int, ...]  # of each hash's rows, which follow those of the hash before
    rows: int  # of the table in each shard
    end_token: int  # in a hash, this token replaces all that came before its last occurrence, or before the start
    coding: Literal["fp8", "nvfp4"] | None = None  # the table is held as it was stored
    factor: float = 1.0  # on every value of such a table

    def parameters(self) -> dict[str, Parameter]:
        """A shard reads the row of zeros in place of one that another shard has."""

        def table(columns: int, dtype: torch.dtype | None) -> Parameter:
            read = (len(self.ends), self.rows + 1)
            return Parameter({"rows": self.rows, "zeros": 1}, columns, read=read, dtype=dtype, offloadable=True)

        if self.coding == "nvfp4":
            return {"table": table(self.dim // 2, torch.uint8), "scales": table(self.dim // NVFP4_BLOCK, FP8)}
        return {"table": table(self.dim, FP8 if self.coding else None)}

    @property
    def _tokens(self) -> Paged:
        """An entry's first four bytes are its position's token."""
        return Paged(1, VEC_VALUES, len(self.multipliers), ("tokens",), gathered=True, shared=True)

    def side_memories(self) -> tuple[Paged]:
        return (self._tokens,)

    def shard(self, count: int, multiple: int) -> tuple[Self, Cuts]:
        rows = Partition.padded(self.rows, count, 1)
        return replace(self, rows=rows.each), dict.fromkeys(("table", "scales"), Cut((rows,)))

    def phases(self, position: int) -> list[Phase]:
        return [Phase(("table",))]

    def spec(self, layout: Layout) -> Fields:
        return {
            "tokens": entries_spec(layout, self._tokens),
            "size": len(self.multipliers),
            **{name: getattr(self, name) for name in ("heads", "dim", "end_token")},
            **{name: f"{{{', '.join(map(str, getattr(self, name)))}}}" for name in ("multipliers", "ends")},
            "shard_rows": self.rows,
            "coding": self.coding and f"Coding::{self.coding.upper()}",
            "factor": self.factor,
            **{role: layout.offset(role) for role in ("table", "scales")},
        }

    def replayable(self, weights: Weights) -> bool:
        return True

    def forward(self, weights: Weights, residual: Residual, batch: Batch, memory: Tensor) -> Tensor:
        residual.join(STREAMS)
        rows = self._hashes(batch) - weights.shard * self.rows
        rows = rows.where((rows >= 0) & (rows < self.rows), self.rows).flatten()

        def read(role: str) -> Tensor:
            table = weights.vectors[role]  # in long words, since it may lie beyond the GPU's link
            return table.view(torch.int64)[rows].view(table.dtype)[:, : self.parameters()[role].columns]

        values, dtype = read("table"), batch.side_layers[self._tokens].dtype
        if self.coding == "nvfp4":
            values = e2m1_weights(nibbles(values), read("scales").float() * self.factor)
        elif self.coding:
            values = values.float() * self.factor
        return values.to(dtype).reshape(len(batch.tokens), -1)

    def _hashes(self, batch: Batch) -> Tensor:
        """int64 [token, hash]: rows of the whole table. It remembers the batch's tokens."""
        spans, layer = batch.spans[self._tokens], batch.side_layers[self._tokens].view(torch.int32)
        entries = layer.view(-1, layer.shape[-1])
        spans.scatter(entries, batch.positions, pad(batch.tokens[:, None], (0, entries.shape[1] - 1)))
        mixed, ended, hashes = batch.tokens.long() * self.multipliers[0], batch.positions < 0, []
        for age, multiplier in enumerate(self.multipliers[1:], 1):
            tokens = entries[spans.places_before(batch.positions, age, self._tokens.page_tokens), 0]
            ended = ended | (batch.positions < age) | (tokens == self.end_token)
            mixed = mixed ^ tokens.long().masked_fill_(ended, self.end_token) * multiplier
            for number in range((age - 1) * self.heads, age * self.heads):
                first = self.ends[number - 1] if number else 0
                hashes.append(mixed % (self.ends[number] - first) + first)
        return torch.stack(hashes, dim=1)


@dataclass(frozen=True)
class NgramMixer(Replicated):
    """The embedding gives one value and, for each stream, a key.

    The dot product of a stream with its key gates the value. The stream adds that gated value, and a dilated causal
    convolution over the gated values of the last positions.
    """

    header = "blocks/ngram_mixer.cuh"

    hidden: int
    width: int  # of the embedding
    taps: int
    dilation: int  # positions from one tap to the next
    eps: float

    def parameters(self) -> dict[str, Parameter]:
        channels = STREAMS * self.hidden
        return {
            "kv": Parameter({"key": channels, "value": self.hidden}, self.width, tiling="residual"),
            **{role: Parameter({role: channels}) for role in ("key_norm", "query_norm", "conv_norm")},
            "conv": Parameter({"conv": channels * self.taps}),  # [channel, tap], the oldest first
        }

    def memory(self) -> Paged:
        """The convolution's inputs. They lie in pages, so a rejected draft or a cache hit needs no undoing."""
        return Paged(1, STREAMS * self.hidden, (self.taps - 1) * self.dilation + 1, ("n-gram inputs",), gathered=True)

    def phases(self, position: int) -> list[Phase]:
        return [Phase(("kv",)), Phase(), Phase(memory_values=self.taps * STREAMS * self.hidden)]

    def spec(self, layout: Layout) -> Fields:
        return {
            "history": entries_spec(layout, self.memory()),
            "kv": layout.projection("kv"),
            **{role: layout.offset(role) for role in ("key_norm", "query_norm", "conv_norm", "conv")},
            "taps": self.taps,
            "dilation": self.dilation,
            "eps": float(self.eps),
        }

    def replayable(self, weights: Weights) -> bool:
        return True

    def forward(self, weights: Weights, residual: Residual, batch: Batch, memory: Tensor) -> Residual:
        def normed(x: Tensor, role: str) -> Tensor:
            return rms_norm(x.float(), (self.hidden,), eps=self.eps).mul_(weights.vectors[role].view(STREAMS, -1))

        streams, embedding = residual.streams(STREAMS), residual.unjoined
        keys, value = weights.matrices["kv"].multiply(embedding).unflatten(1, (-1, self.hidden)).split(STREAMS, dim=1)
        agreement = normed(keys, "key_norm").mul_(normed(streams, "query_norm")).sum(dim=2) * self.hidden**-0.5
        gates = (agreement.abs().clamp_min_(_LEAST_AGREEMENT).sqrt_() * agreement.sign()).sigmoid_()
        gated = gates[:, :, None] * value
        convolved = self._convolve(weights, normed(gated, "conv_norm").flatten(1).to(memory.dtype), batch, memory)
        return Residual(embedding, Streams(gated.add_(streams).add_(silu(convolved, inplace=True).view_as(gated))))

    def _convolve(self, weights: Weights, inputs: Tensor, batch: Batch, memory: Tensor) -> Tensor:
        """FP32. It remembers the inputs."""
        spans, entries = batch.spans[self.memory()], memory.view(-1, inputs.shape[1])
        spans.scatter(entries, batch.positions, inputs)
        *earlier, newest = weights.vectors["conv"].view(-1, self.taps).T.float()
        sums: Tensor = inputs * newest
        for tap, weight in enumerate(reversed(earlier), 1):
            age = tap * self.dilation
            rows = entries.index_select(0, spans.places_before(batch.positions, age, self.memory().page_tokens))
            sums.addcmul_(rows.masked_fill_((batch.positions < age)[:, None], 0), weight)
        return sums
