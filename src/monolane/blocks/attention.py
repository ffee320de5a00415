"""Grouped-query attention with rotary positions, over the paged cache."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from monolane import fused
from monolane.blocks.block import Batch, Block, Fields, Layout, Phase, input_norm
from monolane.blocks.residual import Residual
from monolane.blocks.rope import Rope, rotate
from monolane.fused import paged_attention
from monolane.memory.kinds import BLOCK_TOKENS, Paged, Span, first_visible
from monolane.weights.cuts import Cut, Cuts, Partition
from monolane.weights.parameters import Parameter, Weights, rms_norm

# A context of up to this many pages stays on one SM for each head. That SM falls behind the stream by as many chunks,
# but no exchange is needed to merge splits.
LEAD_PAGES = 8
_SCALES = ("k_scale", "v_scale")
_MASKED_QUERIES = 512  # an explicit mask has queries x keys entries, so those paths take the queries in pieces
_FLASH_ERROR = 0.05  # on values near 1: several times BF16's rounding, and a tenth of what one wrong key does


@dataclass(frozen=True)
class Attention(Block):
    header = "blocks/attention.cuh"

    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    rope: Rope
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    window: int | None = None  # how many positions a query sees, its own included
    sinks: bool = False  # each head has a score of its own, which takes a share of the softmax and adds no value
    gated: bool = False  # gates follow the values in `qkv`, and the result is multiplied by their sigmoid
    fp8_cache: bool = False
    cache_scales: bool = False  # each KV head's keys, and its values, are divided by a scale before they are rounded
    normed: bool = True  # see `input_norm`

    def parameters(self) -> dict[str, Parameter]:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        parts = {"q": queries, "k": keys, "v": keys} | ({"gate": queries} if self.gated else {})
        parameters = {
            **input_norm(self.hidden, self.normed),
            "qkv": Parameter(parts, self.hidden),
            "out": Parameter({"out": self.hidden}, queries, tiling="residual"),
        }
        if self.qkv_bias:
            parameters["qkv_bias"] = Parameter({f"{part}_bias": rows for part, rows in parts.items()})
        if self.out_bias:
            parameters["out_bias"] = Parameter({"out_bias": self.hidden})
        if self.qk_norm:
            parameters["q_norm"] = Parameter({"q_norm": self.head_dim})
            parameters["k_norm"] = Parameter({"k_norm": self.head_dim})
        if self.sinks:
            parameters["sinks"] = Parameter({"sinks": self.heads})
        if self.cache_scales:
            parameters |= {role: Parameter({role: self.kv_heads}) for role in _SCALES}
        return parameters

    def memory(self) -> Paged:
        return Paged(self.kv_heads, self.head_dim, self.window, fp8=self.fp8_cache)

    def with_fp8_cache(self, *, scaled: bool) -> Self:
        return replace(self, fp8_cache=True, cache_scales=scaled)

    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,)

    def shard(self, count: int, multiple: int) -> tuple[Self, Cuts]:
        heads = Partition.of_heads(self.heads, count, "attention heads")
        kv_heads = Partition.of_shared_heads(self.kv_heads, count, "KV heads")
        queries, keys = heads.times(self.head_dim), kv_heads.times(self.head_dim)
        qkv = Cut((queries, keys, keys, queries) if self.gated else (queries, keys, keys))
        cuts = {"qkv": qkv, "qkv_bias": qkv, "sinks": Cut((heads,)), "out": Cut(columns=queries)}
        cuts |= dict.fromkeys(_SCALES, Cut((kv_heads,)))
        return replace(self, heads=heads.each, kv_heads=kv_heads.each), cuts | {"out_bias": Cut.first_only(self.hidden)}

    @property
    def _lead_pages(self) -> int:
        """The pages of wide heads hold so few tokens that every prompt is split anyway, and then evenly is best."""
        return LEAD_PAGES if replace(self.memory(), fp8=False).page_tokens > BLOCK_TOKENS else 1

    def phases(self, position: int) -> list[Phase]:
        past = position - first_visible(position, self.window)
        pages = Phase(memory_values=past * 2 * self.kv_heads * self.head_dim)
        merge = [Phase()] if past >= self._lead_pages * self.memory().page_tokens else []
        return [Phase(("qkv",)), pages, *merge, Phase(("out",))]

    def spec(self, layout: Layout) -> Fields:
        heads = {"heads": self.heads, "kv_heads": self.kv_heads, "head_dim": self.head_dim}
        pages = {"page_tokens": self.memory().page_tokens, "lead_pages": self._lead_pages}
        return {
            "shape": heads | pages | {"gated": self.gated, "fp8": self.fp8_cache or None},
            "qkv": layout.projection("qkv", self.eps),
            "out": layout.projection("out"),
            **{role: layout.offset(role) for role in ("q_norm", "k_norm", "sinks", *_SCALES)},
            "rope": layout.rope(self.rope),
            "scale": math.log2(math.e) / math.sqrt(self.head_dim),
        }

    def forward(self, weights: Weights, residual: Residual, batch: Batch, memory: Tensor) -> Tensor:
        queries, gates = self._project(weights, residual, batch, memory)
        spans, sinks = batch.spans[self.memory()], weights.vectors.get("sinks")
        scales, dtype = self._scales(weights), weights.vectors["norm"].dtype
        if self.replayable(weights):
            tables = (spans.table, spans.pages)
            rows = paged_attention.attend(queries, memory, *tables, self.window, sinks, gates, scales, dtype)
        else:
            pieces = []
            for span, own in zip(spans.each, queries.split(spans.counts), strict=True):
                keys, values = self._past(span, memory, scales, own)
                pieces.append(self._attend(own[None], keys, values, sinks)[0].flatten(1))
            rows = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
            rows = rows if gates is None else gates.float().sigmoid_().mul_(rows).to(rows.dtype)
        return weights.matrices["out"].multiply(rows, weights.vectors.get("out_bias"))

    def replayable(self, weights: Weights) -> bool:
        return self.head_dim in paged_attention.BLOCKINGS and fused.takes_in_place(next(iter(weights.vectors.values())))

    def remember(self, weights: Weights, residual: Residual, batch: Batch, memory: Tensor) -> None:
        self._project(weights, residual, batch, memory)

    def _project(
        self, weights: Weights, residual: Residual, batch: Batch, cache: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Stores the batch's keys and values. Returns its queries as [tokens, heads, head_dim], and any gates."""
        x = residual.normalized(weights.vectors.get("norm"), self.eps)
        qkv = weights.matrices["qkv"].multiply(x, weights.vectors.get("qkv_bias"))
        width = (self.heads + 2 * self.kv_heads) * self.head_dim
        return self._rotate_and_store(weights, qkv[:, :width], batch, cache), qkv[:, width:] if self.gated else None

    def _rotate_and_store(self, weights: Weights, qkv: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        spans, rope_table = batch.spans[self.memory()], batch.rope_tables[self.rope]
        gains = (weights.vectors["q_norm"], weights.vectors["k_norm"]) if self.qk_norm else None
        scales = self._scales(weights)
        if fused.takes(qkv):
            dtype = paged_attention.query_dtype(cache) if self.fp8_cache and self.replayable(weights) else qkv.dtype
            return fused.pages.rotate_and_store(
                qkv, gains, self.eps, rope_table, batch.positions, cache, spans.places, scales, dtype
            )
        q, k, v = qkv.unflatten(1, (-1, self.head_dim)).split((self.heads, self.kv_heads, self.kv_heads), dim=1)
        if gains:
            q, k = rms_norm(q, gains[0], self.eps), rms_norm(k, gains[1], self.eps)
        turns = rope_table[batch.positions]
        k = rotate(k.float() if self.fp8_cache else k, turns)
        if scales:
            k, v = k / scales[0][:, None].float(), v / scales[1][:, None].float()
        if self.fp8_cache:
            largest = torch.finfo(cache.dtype).max
            k, v = (each.clamp(-largest, largest).to(cache.dtype) for each in (k, v))
        for span, *parts in zip(spans.each, k.split(spans.counts), v.split(spans.counts), strict=True):
            span.store(cache, *parts)
        return rotate(q, turns)

    def _scales(self, weights: Weights) -> tuple[Tensor, Tensor] | None:
        return (weights.vectors["k_scale"], weights.vectors["v_scale"]) if self.cache_scales else None

    def _past(
        self, span: Span, cache: Tensor, scales: tuple[Tensor, Tensor] | None, queries: Tensor
    ) -> tuple[Tensor, ...]:
        """The keys and the values that the span's queries see, in the type of those."""
        first = first_visible(span.start, self.window)
        if fused.takes(queries):
            return fused.pages.gather(cache, span.pages, first, span.end, scales, queries.dtype)
        k, v = (each.to(queries.dtype) for each in span.load(cache, first))
        return (k * scales[0][:, None], v * scales[1][:, None]) if scales else (k, v)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        """All are [1, positions, heads, head_dim], and the queries are the last of the keys' positions."""
        if not _has_flash(q.device, q.dtype, self.window is not None):
            return self._attend_by_head(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), sinks).transpose(1, 2)
        return self._flash(q, k, v, sinks)

    def _flash(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        # Called by name, it knows windows and a past without building a mask. Left to choose, PyTorch may take
        # cuDNN, which spends tens of milliseconds planning for each new length.
        left = None if self.window is None else self.window - 1
        flash = torch.ops.aten._flash_attention_forward.default
        results = flash(q, k, v, None, None, q.shape[1], k.shape[1], 0.0, True, False, window_size_left=left)
        attended: Tensor = results[0]
        return attended if sinks is None else attended.mul_(_share_beside(sinks, results[1]).transpose(1, 2))

    def _attend_by_head(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        """The same for [1, heads, positions, head_dim], anywhere."""
        queries, keys = q.shape[2], k.shape[2]
        if sinks is None and queries in (1, keys) and keys <= (self.window or keys):
            return scaled_dot_product_attention(q, k, v, is_causal=queries > 1, enable_gqa=True)
        k, v = (x.repeat_interleave(self.heads // self.kv_heads, dim=1) for x in (k, v))
        pieces = []
        step = _MASKED_QUERIES if sinks is None else -(-_MASKED_QUERIES // self.heads)  # sinks need every head's scores
        for index, piece in enumerate(q.split(step, dim=2)):
            start = keys - queries + index * step
            first, end = first_visible(start, self.window), start + piece.shape[2]
            age = torch.arange(start, end, device=q.device)[:, None] - torch.arange(first, end, device=q.device)
            visible = (age >= 0) & (age < (self.window or keys))
            pieces.append(scaled_dot_product_attention(piece, k[:, :, first:end], v[:, :, first:end], visible))
            if sinks is not None:
                scores = (piece.float() @ k[:, :, first:end].float().mT).mul_(self.head_dim**-0.5)
                pieces[-1].mul_(_share_beside(sinks, scores.masked_fill_(~visible, -torch.inf).logsumexp(dim=3)))
        return torch.cat(pieces, dim=2)


def _share_beside(sinks: Tensor, logsumexp: Tensor) -> Tensor:
    """[1, heads, queries, 1]: how much of the softmax the sinks leave to keys whose scores have this logsumexp."""
    return (logsumexp - sinks[:, None]).sigmoid_()[..., None]


@lru_cache
def _has_flash(device: torch.device, dtype: torch.dtype, windowed: bool) -> bool:
    if device.type != "cuda" or dtype.itemsize != 2 or not torch.backends.cuda.is_flash_attention_available():
        return False
    return fused.is_hopper(device) or _flash_agrees(device, dtype, windowed)


def _flash_agrees(device: torch.device, dtype: torch.dtype, windowed: bool) -> bool:
    """Tries it, since PyTorch promises nothing of a private call.

    Some cards have no such kernel. ROCm's may, without a word, line the queries up with the first keys, not the last.
    """
    block = Attention(hidden=0, heads=4, kv_heads=2, head_dim=64, eps=0, rope=Rope(()), window=3 if windowed else None)
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(dtype)

    for queries in (1, 5):
        q, k, v, sinks = noise(1, queries, 4, 64), noise(1, 12, 2, 64), noise(1, 12, 2, 64), noise(4) + 2
        expected = block._attend(q.float(), k.float(), v.float(), sinks.float())
        try:
            attended = block._flash(*(each.to(device) for each in (q, k, v, sinks)))
        except RuntimeError:
            return False
        if not torch.allclose(attended.cpu().float(), expected, atol=_FLASH_ERROR):
            return False
    return True
