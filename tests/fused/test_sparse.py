"""The kernels of an indexer, of attention over its choices and of gated streams, against their PyTorch twins.

The kernels get their batch as a graph does: with padding, and with no list of its chunks.
"""

from dataclasses import replace

import pytest
import torch

from monolane import fused
from monolane.blocks.compressor import Compressor
from monolane.blocks.connections import GatedConnection
from monolane.blocks.indexed_attention import IndexedAttention
from monolane.blocks.indexer import Indexer
from monolane.blocks.ngram import NgramEmbedding, NgramMixer
from monolane.blocks.residual import Residual
from monolane.blocks.rope import Rope
from monolane.jobs import Chunk
from monolane.prefill.batches import BatchShape
from monolane.weights.matrix import PlainMatrix
from monolane.weights.parameters import Weights
from tests.support.fused import DEVICE, DTYPE, ON_GPU, ULP, noise

pytestmark = [pytest.mark.gpu] if ON_GPU else []
HIDDEN, POSITIONS, PADDING = 64, 1024, 3
ROPE = Rope(tuple(100 ** (-pair / 8) for pair in range(8)))
MEAN = Compressor("keys", 32, 4, 1e-6, ROPE)
INDEXER = Indexer(MEAN, heads=3, chosen=6, max_positions=POSITIONS, normed=True)


def weights_of(parameters):
    weights = Weights()
    for role, each in parameters.items():
        if each.columns is None or each.offloadable:
            shape = (each.rows, each.columns) if each.offloadable else (each.rows,)
            weights.vectors[role] = 1 + noise(*shape, dtype=each.dtype or DTYPE) / 2
        else:
            weights.matrices[role] = PlainMatrix(noise(each.rows, each.columns) / each.columns**0.5)
    return weights


def layers_of(kinds, sequences=3):
    """Their pasts are noise."""
    return {kind: noise(sequences * POSITIONS // kind.page_tokens, *kind.shape) for kind in kinds}


def batch_of(layers, extents, *ropes, as_graph):
    def pages(kind, sequence):
        return list(range(sequence, len(layers[kind]), 3))[::-1]

    chunks = [
        Chunk(list(range(start, end)), start, [pages(kind, sequence) for kind in layers])
        for sequence, (start, end) in enumerate(extents)
    ]
    shape = BatchShape.of(chunks, list(layers))
    if as_graph:
        shape = replace(shape, tokens=shape.tokens + PADDING, chunks=shape.chunks + 1)
    tables = {rope: rope.table(POSITIONS, DEVICE) for rope in ropes}
    return replace(shape.view(shape.pack(chunks).to(DEVICE), tables, () if as_graph else chunks), side_layers=layers)


def rows_for(batch, *shape):
    """The same noise with padding and without."""
    return noise(POSITIONS, *shape)[: len(batch.tokens)]


@pytest.mark.parametrize("keys", [MEAN, Compressor("keys", 48, 4, 1e-6, ROPE, True, True, gathered=True)])
def test_a_compressor_stores_the_same_entries(both, keys):
    def run():
        weights, layers = weights_of(keys.parameters()), layers_of(keys.memories())
        batch = batch_of(layers, [(0, 9), (126, 133), (5, 6)], ROPE, as_graph=fused.takes(noise(1)))
        keys.remember(weights, rows_for(batch, 300)[:, 8 : 8 + keys.inputs.head_dim], batch)
        return list(layers.values())

    torch.testing.assert_close(*both(run), rtol=2 * ULP, atol=4 * ULP)


@pytest.mark.parametrize("weighted", [False, True])
def test_an_indexer_chooses_the_same_entries(both, weighted, monkeypatch):
    """Queries and keys are small whole numbers, so that the scores are exact and many tie."""
    monkeypatch.setattr(fused.indexer, "_SCORES", 8 * 272)
    still = Rope((0.0,) * 8)
    indexer = replace(INDEXER, keys=replace(MEAN, rope=still), weighted=weighted, normed=False)

    def run():
        layers = {kind: (each / 2).round() for kind, each in layers_of([MEAN.entries]).items()}
        batch = batch_of(layers, [(22, 31), (900, 903), (0, 2)], still, as_graph=fused.takes(noise(1)))
        queries, factors = (rows_for(batch, 3 * 32) / 2).round(), rows_for(batch, 3).round()
        queries[10] = 0  # all of its scores tie
        return indexer.choose(Weights(), queries, factors if weighted else None, batch)[:14]

    assert torch.equal(*both(run))


def attended(head_dim, extents):
    """The tests dictate the choices, since rounding would decide a near-tie."""
    torch.manual_seed(0)
    rope = Rope(tuple(100 ** (-2 * pair / head_dim) for pair in range(head_dim // 2)))
    block = IndexedAttention(
        HIDDEN, 6, 2, head_dim, 1e-6, rope, qk_norm=True, gated=True, normed=False, indexer=INDEXER
    )
    weights, layers = weights_of(block.parameters()), layers_of((block.memory(), *block.side_memories()))
    batch = batch_of(layers, extents, *block.ropes(), as_graph=fused.takes(noise(1)))
    rows = block.forward(weights, Residual(rows_for(batch, HIDDEN)), batch, layers[block.memory()])
    return rows[: sum(end - start for start, end in extents)]


@pytest.fixture
def spread_choices(monkeypatch):
    def choose(self, weights, queries, head_weights, batch):
        counts, places = (batch.positions[:, None] + 1) // 4, torch.arange(self.chosen, device=DEVICE)
        return torch.where(
            counts > self.chosen, places * counts // self.chosen, places.where(places < counts, -1)
        ).int()

    monkeypatch.setattr(Indexer, "choose", choose)


def test_gathered_keys_give_the_attention_of_masked_ones(both, spread_choices):
    torch.testing.assert_close(*both(lambda: attended(48, [(20, 29), (702, 705), (0, 2)])), rtol=0, atol=4 * ULP)


@pytest.mark.parametrize("head_dim", [64, 256] if ON_GPU else [64])
@pytest.mark.slow
def test_hoppers_masked_attention_hands_over_to_gathering(in_place, spread_choices, head_dim, monkeypatch):
    monkeypatch.setattr(fused.chosen_keys, "MASKED_POSITIONS", 320)
    extents = [(20, 29), (702, 704), (300, 323)]
    rows = attended(head_dim, extents)
    monkeypatch.setattr(fused, "takes", lambda _: False)
    torch.testing.assert_close(rows, attended(head_dim, extents), rtol=0, atol=4 * ULP)


def test_connections_join_each_output_once(both):
    def run():
        residual, results = Residual(noise(5, HIDDEN).float()), []
        for writes in (True, True, False):
            block = GatedConnection(HIDDEN, 1e-6, writes, 16)
            weights = weights_of(block.parameters())
            block.forward(weights, residual, None, None)  # as another shard of the same process would
            residual = block.forward(weights, residual, None, None)
            results += [residual.total().float(), residual.streams(4).clone()]
            residual.add(noise(5, HIDDEN))
        return results

    torch.testing.assert_close(*both(run), rtol=4 * ULP, atol=4 * ULP)


def test_padding_leaves_the_ngram_layers_memory_alone():
    embedding, mixer = NgramEmbedding(2, 16, (3, 5, 7), (11, 24, 41, 60), 60, 8), NgramMixer(HIDDEN, 64, 4, 3, 1e-6)

    def run(as_graph):
        torch.manual_seed(0)
        weights = [weights_of(block.parameters()) for block in (embedding, mixer)]
        layers = layers_of((mixer.memory(), *embedding.side_memories()))
        batch = batch_of(layers, [(0, 12), (126, 133), (5, 6)], as_graph=as_graph)
        residual = Residual(rows_for(batch, HIDDEN).float())
        residual.add(embedding.forward(weights[0], residual, batch, None))
        streams = mixer.forward(weights[1], residual, batch, layers[mixer.memory()]).streams(4)
        return streams[:20], *layers.values()

    torch.testing.assert_close(run(True), run(False), rtol=2 * ULP, atol=2 * ULP, equal_nan=True)
