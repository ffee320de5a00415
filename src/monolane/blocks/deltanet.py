"""Gated DeltaNet: in place of a cache, each head has a state of fixed size, which every token fades and corrects."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from monolane import fused
from monolane.blocks.block import Batch, Block, Fields, Layout, Phase, input_norm
from monolane.blocks.residual import Residual
from monolane.memory.kinds import SEGMENT_TOKENS, Recurrent, States
from monolane.weights.cuts import Cut, Cuts, Partition
from monolane.weights.parameters import Parameter, Weights, rms_norm

HISTORY = 4  # places for each channel of the convolution, whatever the taps: one 16-byte load
UNIT_EPS = 1e-6  # under the root that brings queries and keys to unit length; no config has a say in it


@dataclass(frozen=True)
class DeltaNet(Block):
    """Value head h uses key head `h // (value_heads // key_heads)`."""

    header = "blocks/deltanet.cuh"

    hidden: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the causal convolution over each channel
    eps: float
    sigmoid_gate: bool = False  # on the output, in place of SiLU
    normed: bool = True  # see `input_norm`

    @property
    def channels(self) -> int:
        """All queries, all keys, all values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def parameters(self) -> dict[str, Parameter]:
        keys, values = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        return {
            **input_norm(self.hidden, self.normed),
            "qkvz": Parameter({"q": keys, "k": keys, "v": values, "z": values}, self.hidden),
            "ba": Parameter({"b": self.value_heads, "a": self.value_heads}, self.hidden, plain=True),
            "conv": Parameter({"conv": self.channels * self.taps}),  # [channel, tap], the oldest first
            "a_log": Parameter({"a_log": self.value_heads}),
            "dt_bias": Parameter({"dt_bias": self.value_heads}),
            "out_norm": Parameter({"out_norm": self.value_dim}),
            "out": Parameter({"out": self.hidden}, values, tiling="residual"),
        }

    def memory(self) -> Recurrent:
        """The state [value head, key_dim, value_dim], then each channel's last `taps - 1` inputs, oldest first."""
        journal_values = (
            self.value_heads * (self.key_dim + self.value_dim + 4) + self.channels
        )  # see deltanet_memory.cuh
        return Recurrent(self.value_heads * self.key_dim * self.value_dim + self.channels * HISTORY, journal_values)

    def shard(self, count: int, multiple: int) -> tuple[Self, Cuts]:
        value_heads = Partition.of_heads(self.value_heads, count, "DeltaNet value heads")
        key_heads = Partition.of_shared_heads(self.key_heads, count, "DeltaNet key heads")
        keys, values = key_heads.times(self.key_dim), value_heads.times(self.value_dim)
        return replace(self, key_heads=key_heads.each, value_heads=value_heads.each), {
            "qkvz": Cut((keys, keys, values, values)),
            "ba": Cut((value_heads, value_heads)),
            "conv": Cut(tuple(channels.times(self.taps) for channels in (keys, keys, values))),
            "a_log": Cut((value_heads,)),
            "dt_bias": Cut((value_heads,)),
            "out": Cut(columns=values),
        }

    def phases(self, position: int) -> list[Phase]:
        return [Phase(("qkvz", "ba")), Phase(memory_values=2 * self.memory().values, recurrent=True), Phase(("out",))]

    def spec(self, layout: Layout) -> Fields:
        return {
            "qkvz": layout.projection("qkvz", self.eps),
            "ba": {**layout.projection("ba", self.eps), "backwards": True},
            "out": layout.projection("out"),
            **{role: layout.offset(role) for role in ("conv", "a_log", "dt_bias", "out_norm")},
            **{size: getattr(self, size) for size in ("key_heads", "value_heads", "key_dim", "value_dim", "taps")},
            "journal_values": self.memory().journal_values,
            "sigmoid_gate": self.sigmoid_gate,
        }

    def forward(self, weights: Weights, residual: Residual, batch: Batch, memory: Tensor) -> Tensor:
        vectors = weights.vectors
        x = residual.normalized(vectors.get("norm"), self.eps)
        qkvz, ba = weights.matrices["qkvz"].multiply(x), weights.matrices["ba"].multiply(x)
        if self.replayable(weights):
            gated = self._fused(vectors, qkvz, ba, batch.states, memory)
        else:
            chunks = batch.states.of_chunks(memory)
            gated = torch.cat([self._one_chunk(vectors, qkvz[rows], ba[rows], state) for rows, state in chunks])
        return weights.matrices["out"].multiply(gated)

    def replayable(self, weights: Weights) -> bool:
        return fused.takes(weights.vectors["out_norm"])

    def _fused(self, vectors: dict[str, Tensor], qkvz: Tensor, ba: Tensor, states: States, layer: Tensor) -> Tensor:
        history = layer[:, -self.channels * HISTORY :].unflatten(1, (self.channels, HISTORY))
        convolve = partial(
            fused.deltanet.convolve, qkvz, vectors["conv"], history, states.segments, states.segment_tokens
        )
        qk = convolve(0, 2 * self.key_heads, self.key_dim, UNIT_EPS)
        v = convolve(2 * self.key_heads * self.key_dim, self.value_heads, self.value_dim, None)
        moves = (layer, states.segments, states.segment_tokens, states.chunks)
        recalled = fused.deltanet.recall(qk, v, ba, vectors["a_log"], vectors["dt_bias"], *moves)
        return fused.deltanet.gate(recalled, qkvz, vectors["out_norm"], self.eps, self.sigmoid_gate)

    def _one_chunk(self, vectors: dict[str, Tensor], qkvz: Tensor, ba: Tensor, memory: Tensor) -> Tensor:
        b, a = ba.float().chunk(2, dim=1)
        log_decays = softplus(a + vectors["dt_bias"]).mul_(vectors["a_log"].float().exp().neg_())
        state = memory[: -self.channels * HISTORY].view(self.value_heads, self.key_dim, self.value_dim)
        history = memory[-self.channels * HISTORY :].view(self.channels, HISTORY)
        q, k, v = self._convolve(qkvz, vectors["conv"], history)
        kept = history[:, : self.taps - 1]
        kept.copy_(torch.cat((kept, qkvz[-HISTORY:, : self.channels].T), dim=1)[:, min(len(qkvz), HISTORY) :])
        recalled = _recall(q, k, v, log_decays, b.sigmoid(), state)
        gates = qkvz[:, self.channels :].float()
        opened = gates.sigmoid() if self.sigmoid_gate else silu(gates)
        return opened.mul_(rms_norm(recalled, vectors["out_norm"].float(), self.eps).flatten(1)).to(qkvz.dtype)

    def _convolve(self, qkvz: Tensor, conv: Tensor, history: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """FP32 queries, keys and values, each [token, head, dimension]. Queries and keys have unit length."""
        keys = self.key_heads * self.key_dim
        inputs = torch.cat((history[:, : self.taps - 1].T, qkvz[:, : self.channels]))
        convolved = inputs.new_zeros((len(qkvz), self.channels))
        for tap, weight in enumerate(conv.view(-1, self.taps).T.float()):
            convolved.addcmul_(inputs[tap : tap + len(qkvz)], weight)
        qk = silu(convolved, inplace=True)[:, : 2 * keys].unflatten(1, (-1, self.key_dim))
        q, k = qk.mul_(qk.square().sum(dim=2, keepdim=True).add_(UNIT_EPS).rsqrt_()).chunk(2, dim=1)
        return q, k, convolved[:, 2 * keys :].unflatten(1, (-1, self.value_dim))


def _recall(q: Tensor, k: Tensor, v: Tensor, log_decays: Tensor, rates: Tensor, state: Tensor) -> Tensor:
    """Each token fades `state`, moves what it holds for `k` towards `v` at its rate, and reads it with `q`.

    A token's correction depends linearly on those before it, so a chunk's are the solution of a triangular system.
    """
    q, k = (each.repeat_interleave(v.shape[1] // each.shape[1], dim=1) for each in (q, k))
    by_head = (each.transpose(0, 1) for each in (q, k, v, log_decays[..., None], rates[..., None]))
    pieces = []
    for queries, keys, values, logs, rate in zip(*(each.split(SEGMENT_TOKENS, dim=1) for each in by_head), strict=True):
        # Summed for each pair of tokens: a difference of running sums would lose its digits after one steep decay.
        between = logs.expand(-1, -1, logs.shape[1]).tril(-1).cumsum(dim=1).exp_().tril_()
        since_start = logs.cumsum(dim=1).exp_()
        wanted = (values - since_start * (keys @ state)).mul_(rate)
        overlaps = (keys @ keys.mT).mul_(between).mul_(rate)
        corrections = torch.linalg.solve_triangular(overlaps, wanted, upper=False, unitriangular=True)
        pieces.append((since_start * (queries @ state)).baddbmm_((queries @ keys.mT).mul_(between), corrections))
        state.mul_(since_start[:, -1:]).baddbmm_(keys.mT * between[:, -1:], corrections)
    return torch.cat(pieces, dim=1).mul_(q.shape[2] ** -0.5).transpose(0, 1)
