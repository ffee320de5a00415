"""Prefill's kernels for latent attention: against their twins, and against the softmax in FP64."""

from functools import partial

import pytest
import torch

from monolane.blocks import LatentAttention, latent_forms
from monolane.blocks.rope import Rope
from monolane.fused import hopper, latent_attention
from monolane.jobs import Chunk
from monolane.memory.kinds import Paged, Span
from monolane.prefill.batches import BatchShape
from monolane.weights.parameters import Weights
from tests.support.fused import DEVICE, DTYPE, ON_GPU, ULP, noise

pytestmark = [pytest.mark.gpu] if ON_GPU else []
slow = partial(pytest.param, marks=[] if ON_GPU else pytest.mark.slow)
SCALE = 0.11


def batch_with_pages(kind, extents, padding, rope_tables=None):
    """And a layer of NaNs."""
    counts = [-(-end // kind.page_tokens) for _, end in extents]
    tables = torch.randperm(sum(counts)).split(counts)
    pairs = zip(extents, tables, strict=True)
    chunks = [Chunk([0] * (end - start), start, [own.tolist()]) for (start, end), own in pairs]
    shape = BatchShape(sum(len(chunk.tokens) for chunk in chunks) + padding, len(chunks) + padding, (kind,))
    layer = torch.full((sum(counts), *kind.shape), torch.nan, dtype=DTYPE, device=DEVICE)
    return shape.view(shape.pack(chunks).to(DEVICE), rope_tables or {}, chunks), layer


def filled(kind, extents, padding=0):
    """The spans, their layer, and each one's entries."""
    batch, layer = batch_with_pages(kind, extents, padding)
    entries = [noise(end, kind.head_dim) for _, end in extents]
    for span, own in zip(batch.spans[kind].each, entries, strict=True):
        Span(0, span.end, span.pages, kind.page_tokens).store(layer, own[:, None])
    return batch.spans[kind], layer, entries


def textbook(queries, entries, rank):
    """[token, head, rank], for queries that are the last of the entries' positions."""
    scores = SCALE * queries.double() @ entries.double().T
    future = torch.ones(len(queries), len(entries), device=DEVICE).triu(len(entries) - len(queries) + 1).bool()
    return scores.masked_fill(future[:, None], -torch.inf).softmax(dim=2) @ entries[:, :rank].double()


@pytest.mark.parametrize(("heads", "rank", "rope_dim"), [(20, 512, 64), (35, 48, 48)])
def test_entries_reach_their_pages_and_nothing_else_and_queries_are_turned(both, heads, rank, rope_dim):
    rope = Rope(tuple(0.9**i for i in range(rope_dim // 2)))
    block = LatentAttention(16, heads, None, rank, 16, rope_dim, 16, 1e-2, 1e-2, rope, SCALE)

    class Given:
        def __init__(self, values):
            self.multiply = self.normalized = lambda *_: values

    def run():
        batch, layer = batch_with_pages(block.memory(), [(13, 18), (62, 66)], 0, {rope: rope.table(70, DEVICE)})
        down = Given(noise(9, block.parameters()["down"].rows) / 4)
        weights = Weights({"down": down}, {"norm": None, "entry_norm": noise(rank)})
        return layer, block._queries(weights, block._project(weights, down, batch, layer), batch)

    torch.testing.assert_close(*both(run), rtol=2 * ULP, atol=2 * ULP, equal_nan=True)


@pytest.mark.usefixtures("in_place")
@pytest.mark.parametrize(
    ("heads", "rank", "rope_dim", "extents"),
    [
        slow(3, 64, 16, [(0, 70), (301, 302), (120, 170)]),
        slow(20, 512, 64, [(900, 903)]),  # so few queries that the keys are split
        *([(20, 512, 64, [(0, 700), (5000, 5300), (77, 78)])] if ON_GPU else []),
    ],
)
def test_each_chunk_sees_its_own_entries_and_nothing_else(heads, rank, rope_dim, extents, monkeypatch):
    if not ON_GPU and len(extents) == 1:
        monkeypatch.setattr(hopper, "sm_count", lambda _: 8)
    spans, layer, entries = filled(Paged(1, rank + rope_dim, parts=("entries",)), extents, padding=3)
    tokens = sum(spans.counts)
    queries = noise(tokens + 3, heads, rank + rope_dim)
    latent, rotated = queries[:, :, :rank].transpose(0, 1).contiguous(), queries[:, :, rank:]
    rows = latent_attention.attend(latent, rotated, layer, spans.table, spans.pages, SCALE).transpose(0, 1)
    expected = torch.cat(
        [textbook(*each, rank) for each in zip(queries[:tokens].split(spans.counts), entries, strict=True)]
    )
    torch.testing.assert_close(rows[:tokens].double(), expected, rtol=2 * ULP, atol=2 * ULP)


@pytest.mark.usefixtures("in_place")
@pytest.mark.parametrize("form", [slow(latent_forms.absorbed), slow(latent_forms.expanded)])
def test_each_form_is_the_textbooks_attention(form, monkeypatch):
    heads, rank, plain_dim, rope_dim, value_dim = 3, 64, 32, 16, 16
    monkeypatch.setattr(latent_forms, "_EXPANDED_BYTES", 200_000)  # so that the heads take turns
    spans, layer, entries = filled(Paged(1, rank + rope_dim, parts=("entries",)), [(0, 40), (120, 170)])
    queries, out = noise(90, heads, plain_dim + rope_dim), noise(90, heads, value_dim)
    keys, values = noise(heads, rank, plain_dim) / rank**0.5, noise(heads, value_dim, rank) / rank**0.5
    form(queries, keys, values, layer, spans, SCALE, out)
    plain, rotated = queries.double().tensor_split([plain_dim], dim=2)
    absorbed = torch.cat((torch.einsum("thp,hrp->thr", plain, keys.double()), rotated), dim=2)
    attended = torch.cat([textbook(*each, rank) for each in zip(absorbed.split(spans.counts), entries, strict=True)])
    expected = torch.einsum("thr,hvr->thv", attended, values.double())
    torch.testing.assert_close(out.double(), expected, rtol=2 * ULP, atol=2 * ULP)
