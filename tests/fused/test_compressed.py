"""Prefill's kernels for DeepSeek-V4's blocks, against their twins."""

import pytest
import torch

from monolane.blocks import entry_lists
from monolane.blocks.compressor import Compressor
from monolane.blocks.connections import HyperConnection
from monolane.blocks.indexer import Indexer
from monolane.blocks.residual import Residual
from monolane.blocks.rope import Rope
from monolane.jobs import Chunk
from monolane.memory.kinds import Paged
from monolane.prefill.batches import batch_of
from monolane.weights.parameters import Weights
from tests.support.fused import DEVICE, DTYPE, ON_GPU, ULP, noise

pytestmark = [pytest.mark.gpu] if ON_GPU else []
EXTENTS = [(0, 5), (300, 303)]
ROPE = Rope((1.0, 0.1))


def batch_with_layers(*kinds):
    tables = [torch.randperm(40).view(2, 20).tolist() for _ in kinds]
    chunks = [Chunk([0] * (end - start), start, [each[i] for each in tables]) for i, (start, end) in enumerate(EXTENTS)]
    batch = batch_of(chunks, kinds, {ROPE: ROPE.table(400, DEVICE)}, torch.device(DEVICE))
    return batch, [noise(40, *kind.shape) for kind in kinds]


@pytest.mark.parametrize(("heads", "dim"), [(64, 512), (10, 48)])
@pytest.mark.parametrize("more", ["window only", "all", "chosen"])
def test_each_token_attends_to_its_own_lists(both, heads, dim, more):
    window = Paged(1, dim, 40, ("entries",), gathered=True)
    compressed = Paged(1, dim, None, ("compressed",), stride=4, gathered=True)

    def run():
        batch, layers = batch_with_layers(window, compressed)
        chosen = torch.stack([torch.randperm(75)[:35] for _ in batch.positions]).int().to(DEVICE)
        lists = [entry_lists.window_of(window, layers[0], batch)]
        if more != "window only":
            lists.append(entry_lists.compressed_of(compressed, layers[1], batch, chosen if more == "chosen" else None))
        queries = 3 * noise(len(chosen), heads, dim)
        entry_lists.attend_in_place(queries, lists, 2 * noise(heads, dtype=torch.float32), 1e-6)
        return queries

    torch.testing.assert_close(*both(run), atol=4 * ULP, rtol=2 * ULP)


@pytest.mark.parametrize(("heads", "dim"), [(64, 128), (4, 32)])
def test_the_indexer_chooses_the_same_entries(both, heads, dim):
    indexer = Indexer(Compressor("keys", dim, 2, 1e-6, ROPE), heads, chosen=12, max_positions=400, weighted=True)

    def run():
        batch, (layer,) = batch_with_layers(indexer.keys.entries)
        batch.side_layers[indexer.keys.entries] = layer
        return indexer.choose(Weights(), noise(8, heads * dim), noise(8, 2 * heads)[:, :heads], batch)

    assert torch.equal(*both(run))


@pytest.mark.parametrize("hidden", [80, 4096])
def test_a_hyper_connection_joins_and_reads_the_streams(both, hidden):
    block = HyperConnection(hidden, 1e-6, writes=True, rounds=20, floor=1e-6)

    def run():
        vectors = {role: noise(each.rows, dtype=each.dtype or DTYPE) for role, each in block.parameters().items()}
        vectors["mixer"] /= hidden**0.5
        residual = Residual(noise(3, hidden, dtype=torch.float32))
        for _ in range(2):
            residual = block.forward(Weights(vectors=vectors), residual, None, None)
            residual.add(noise(3, hidden))
        return residual.total(), residual.streams(4)

    torch.testing.assert_close(*both(run), atol=1e-4, rtol=1e-4)
