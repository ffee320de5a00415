"""A part of some attention blocks, which pools the inputs of a few positions into one entry."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from monolane import fused
from monolane.blocks.block import Batch, Fields, Layout
from monolane.blocks.rope import Rope, rotate_tail
from monolane.memory.kinds import Paged, Span
from monolane.weights.parameters import Parameter, Weights, rms_norm


@dataclass(frozen=True)
class Compressor:
    """An entry is its group's mean or, if `gated`, a softmax-weighted sum for each channel. It is then normalised, and
    rotated as the group's first position. The block makes the inputs: a position's values, and then as many gates."""

    name: str  # tells its parameters and memories from those of the block's other compressors
    dim: int
    stride: int
    eps: float
    rope: Rope  # turns pairs of neighbours among the last dimensions
    gated: bool = False
    overlaps: bool = False  # values and gates have two halves: one for the next group's entry, then one for their own
    gathered: bool = False  # see `Paged`, for this and the next
    drafter: bool = False

    @property
    def width(self) -> int:
        """Of a position's values."""
        return self.dim * (1 + self.overlaps)

    @property
    def inputs(self) -> Paged:
        """The positions still to be pooled. They lie in pages, so a rejected draft or a cache hit needs no undoing."""
        window, values = self.stride * (1 + self.overlaps), self.width * (1 + self.gated)
        return Paged(1, values, window, (f"{self.name} inputs",), gathered=True, drafter=self.drafter)

    @property
    def entries(self) -> Paged:
        kind = Paged(1, self.dim, None, (self.name,), stride=self.stride, gathered=self.gathered, shared=True)
        return replace(kind, drafter=self.drafter)

    def memories(self) -> tuple[Paged, Paged]:
        return self.inputs, self.entries

    def parameters(self) -> dict[str, Parameter]:
        """The gates' bias is [position in the group, channel]."""
        norm, bias = f"{self.name}_norm", f"{self.name}_gate_bias"
        parameters = {norm: Parameter({norm: self.dim})}
        if self.gated:
            parameters[bias] = Parameter({bias: self.stride * self.width}, dtype=torch.float32)
        return parameters

    def spec(self, layout: Layout) -> Fields:
        return {
            "inputs": entries_spec(layout, self.inputs),
            "entries": entries_spec(layout, self.entries),
            "stride": self.stride,
            "overlaps": self.overlaps,
            "bias": layout.offset(f"{self.name}_gate_bias"),
            "norm": layout.offset(f"{self.name}_norm"),
            "eps": float(self.eps),
            "rope": {"table": layout.rope(self.rope), "dims": 2 * len(self.rope.frequencies)},
        }

    def remember(self, weights: Weights, inputs: Tensor, batch: Batch) -> None:
        """Stores the batch's inputs, and the entries that they complete."""
        if fused.takes(inputs):
            fused.compressor.remember(
                inputs,
                batch.positions,
                batch.paged_layer(self.inputs),
                batch.paged_layer(self.entries),
                gains=weights.vectors[f"{self.name}_norm"],
                gate_bias=weights.vectors.get(f"{self.name}_gate_bias"),
                turns=batch.rope_tables[self.rope],
                eps=self.eps,
                stride=self.stride,
                overlaps=self.overlaps,
            )
            return
        spans, kept = batch.spans[self.inputs], batch.side_layers[self.inputs]
        for span, own, target in zip(spans.each, inputs.split(spans.counts), self.entry_spans(batch), strict=True):
            span.store(kept, own[:, None])
            if target.end > target.start:
                entries = rms_norm(self._pool(weights, span, kept), weights.vectors[f"{self.name}_norm"], self.eps)
                turns = batch.rope_tables[self.rope][target.start * self.stride :: self.stride][: len(entries)]
                target.store(batch.side_layers[self.entries], rotate_tail(entries[:, None], turns))

    def entry_spans(self, batch: Batch) -> list[Span]:
        """For each chunk, the entries that it completes."""
        return [span.entries(self.stride) for span in batch.spans[self.entries].each]

    def _pool(self, weights: Weights, span: Span, kept: Tensor) -> Tensor:
        """FP32 [group, dim], for the groups that end in the span."""
        first, end = span.start // self.stride, span.end // self.stride
        earliest = max(0, first - self.overlaps)
        (rows,) = span.load(kept, earliest * self.stride)
        groups = rows[0, : (end - earliest) * self.stride, 0].float().unflatten(0, (-1, self.stride))
        values, gates = groups.split((self.width, groups.shape[2] - self.width), dim=2)
        if self.gated:
            gates = gates + weights.vectors[f"{self.name}_gate_bias"].view(self.stride, self.width)
        else:
            gates = torch.zeros_like(values)
        if self.overlaps:
            values, gates = self._with_earlier(values, 0), self._with_earlier(gates, -torch.inf)
        return torch.sum(gates.softmax(dim=1) * values, dim=1)[first - earliest :]

    def _with_earlier(self, groups: Tensor, nothing: float) -> Tensor:
        """Each group's second halves, after the first halves of the group before it."""
        earlier = pad(groups[:-1, :, : self.dim], (0, 0, 0, 0, 1, 0), value=nothing)
        return torch.cat((earlier, groups[:, :, self.dim :]), dim=1)


def entries_spec(layout: Layout, kind: Paged) -> Fields:
    """Memory with one head, as an `EntriesSpec`."""
    sizes = {"page_entries": kind.page_entries, "block_entries": kind.block_entries}
    return {"memory": layout.pool(kind), "dim": len(kind.parts) * kind.head_dim, **sizes}
