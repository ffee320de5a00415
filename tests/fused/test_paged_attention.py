"""Attention over the pages in place, against the softmax in FP64."""

from functools import partial

import pytest
import torch

from monolane.fused import hopper, paged_attention
from monolane.jobs import Chunk
from monolane.memory.kinds import Paged, first_visible
from monolane.prefill.batches import BatchShape
from tests.support.fused import DEVICE, DTYPE, ON_GPU
from tests.support.fused import noise as fused_noise

pytestmark = [pytest.mark.usefixtures("in_place"), *([pytest.mark.gpu] if ON_GPU else [])]
KV_HEADS = 2


def textbook(q, k, v, window, sinks):
    group, (queries, keys) = q.shape[1] // k.shape[1], (len(q), len(k))
    k, v = (each.double().repeat_interleave(group, dim=1) for each in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) / q.shape[2] ** 0.5
    age = torch.arange(keys - queries, keys, device=DEVICE)[:, None] - torch.arange(keys, device=DEVICE)
    scores = scores.masked_fill((age < 0) | (age >= (window or keys)), -torch.inf)
    if sinks is not None:
        scores = torch.cat((scores, sinks.double()[:, None, None].expand(-1, queries, 1)), dim=2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(dim=2)[..., :keys], v).flatten(1)


@pytest.mark.parametrize(
    ("head_dim", "group", "window", "extras", "extents"),
    [
        (128, 3, None, False, [(0, 70), (301, 302), (120, 170)]),
        (128, 3, None, False, [(1500, 1510)]),  # so few queries that the keys are split
        pytest.param(96, 2, 70, True, [(100, 190)], marks=[] if ON_GPU else pytest.mark.slow),
        (64, 8, 100, True, [(0, 30), (333, 390)]),
        pytest.param(256, 2, None, True, [(700, 770), (0, 1)], marks=[] if ON_GPU else pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("fp8", [False, pytest.param(True, marks=[] if ON_GPU else pytest.mark.slow)])
def test_each_chunk_sees_its_own_past_and_nothing_else(head_dim, group, window, extras, extents, fp8, monkeypatch):
    if not ON_GPU and len(extents) == 1:
        monkeypatch.setattr(hopper, "sm_count", lambda _: 8)
    kind, heads = Paged(KV_HEADS, head_dim, window, fp8=fp8), KV_HEADS * group
    dtype = torch.bfloat16 if fp8 and extras else DTYPE  # with FP8 the products are in FP16, whatever the model's type
    noise, ulp = partial(fused_noise, dtype=dtype), torch.finfo(dtype).eps
    scales = torch.tensor([[0.3, 0.02], [0.01, 3.0]]).to(DEVICE, dtype).unbind() if fp8 and extras else None
    counts = [-(-end // kind.page_tokens) for _, end in extents]
    layer = torch.full((sum(counts), *kind.shape), torch.nan, dtype=kind.stored_as(dtype), device=DEVICE)
    tables = torch.randperm(sum(counts)).split(counts)
    chunks = [
        Chunk([0] * (end - start), start, [own.tolist()]) for (start, end), own in zip(extents, tables, strict=True)
    ]
    tokens = sum(len(chunk.tokens) for chunk in chunks)
    shape = BatchShape(tokens + 5, len(chunks) + 2, (kind,))
    spans = shape.view(shape.pack(chunks).to(DEVICE), {}, chunks).spans[kind]
    queries = noise(tokens + 5, heads, head_dim) * 2
    sinks, gates = (
        (noise(heads) + 3, noise(tokens + 5, 2 * heads * head_dim)[:, heads * head_dim :]) if extras else (None, None)
    )
    expected = []
    for span, own in zip(spans.each, queries[:tokens].split(spans.counts), strict=True):
        k, v = noise(span.end, KV_HEADS, head_dim), noise(span.end, KV_HEADS, head_dim)
        first = first_visible(span.start, window)
        factors = [each[:, None].double() for each in scales] if scales else (1, 1)
        k, v = (
            (each / factor).float().clamp(-448, 448).to(layer.dtype)
            for each, factor in zip((k, v), factors, strict=True)
        )
        type(span)(first, span.end, span.pages, kind.page_tokens).store(layer, k[first:], v[first:])
        expected.append(textbook(own, k.double() * factors[0], v.double() * factors[1], window, sinks))
    expected = torch.cat(expected) * (gates[:tokens].double().sigmoid() if extras else 1)
    rows = paged_attention.attend(queries, layer, spans.table, spans.pages, window, sinks, gates, scales)
    torch.testing.assert_close(rows[:tokens].double(), expected, rtol=2 * ulp, atol=2 * ulp)
