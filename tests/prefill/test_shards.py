"""One rank for each of several peers: what they read, what they send, and that they agree."""

import threading

import pytest
import torch

from monolane.backends import BackendOptions, capacity
from monolane.check.compare import Reference
from monolane.checkpoint.files import TensorFiles
from monolane.checkpoint.folder import Checkpoint
from monolane.errors import MonolaneError
from monolane.models import describe
from monolane.models.sharding import split
from monolane.peers import ALONE
from tests.backends.thread_peers import on_each, open_rank
from tests.backends.torch_rig import TOKENS, forced_logits, pages_of
from tests.support.checkpoints import reference_logits, write_checkpoint
from tests.support.laneformer import write_laneformer

HIDDEN = 128


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    settings = {"hidden_size": HIDDEN, "num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 301}
    return write_checkpoint(tmp_path_factory.mktemp("llama"), **settings, attention_bias=True)


def test_every_rank_decodes_the_same_logits_of_the_whole_vocabulary(folder):
    first, *others = on_each(4, lambda peers: forced_logits(open_rank(folder, peers), 97))
    torch.testing.assert_close(first, reference_logits(folder, TOKENS, torch.float32)[97:], atol=2e-4, rtol=0)
    assert all(torch.equal(first, each) for each in others)


def test_one_16_bit_sum_for_each_block_is_within_the_bound(folder):
    def work(peers):
        network = open_rank(folder, peers, torch.bfloat16).network
        peers.added.clear()
        return network.logits(network.advance(TOKENS, 0, pages_of(network))).cpu(), peers.added

    logits, added = on_each(8, work)[0]
    assert added == 5 * [(torch.bfloat16, (len(TOKENS), HIDDEN))]
    reference = Reference(*(reference_logits(folder, TOKENS, dtype) for dtype in (torch.float32, torch.bfloat16)))
    assert reference.compare(logits).passed


@pytest.mark.gpu
@pytest.mark.parametrize("lanes", [False, True])
def test_local_shards_prefill_through_the_fused_kernels(folder, tmp_path, lanes):
    folder = write_laneformer(tmp_path, use_early_comm=True, replicated_rmsn_scale=False) if lanes else folder
    network = open_rank(folder, ALONE, torch.bfloat16, ranks=4).network
    network.prefill(TOKENS[:30], 0, pages_of(network))
    runs = (reference_logits(folder, TOKENS, dtype, "cuda")[30:] for dtype in (torch.float32, torch.bfloat16))
    assert Reference(*runs).compare(network.logits(network.advance(TOKENS[30:], 30, pages_of(network)))).passed


def test_no_row_is_read_twice_unless_ranks_share_it(folder, monkeypatch):
    read, slabs = [], TensorFiles.slabs

    def counting(files, name, *more):
        for slab in slabs(files, name, *more):
            read.append((name, len(slab)))
            yield slab

    def rows_read(module):
        return sum(rows for name, rows in read if name.endswith(f"{module}.weight"))

    monkeypatch.setattr(TensorFiles, "slabs", counting)
    modules = ("lm_head", "0.self_attn.k_proj", "0.mlp.up_proj", "0.mlp.down_proj")
    open_rank(folder, ALONE, ranks=8)
    assert list(map(rows_read, modules)) == [301, 64, 96, HIDDEN]
    read.clear()
    on_each(8, lambda peers: open_rank(folder, peers))
    assert list(map(rows_read, modules)) == [301, 2 * 64, 96, 8 * HIDDEN]


def test_all_ranks_plan_for_the_one_with_least_room(folder, monkeypatch):
    model, card = split(describe(Checkpoint.open(folder)), 4), threading.local()
    page_bytes = 2 * 2 * 64 * 2 * 16 * 2  # of two shards
    monkeypatch.setattr(capacity, "free_bytes", lambda device: card.free_bytes)

    def plan(peers, **options):
        card.free_bytes = 2 * 10**9 + (50, 10)[peers.index] * page_bytes
        return capacity.plan_capacity(model, torch.bfloat16, BackendOptions(**options), torch.device("cuda"), 0, peers)

    def refused(peers):
        with pytest.raises(MonolaneError, match="each of its 2 ranks needs"):
            plan(peers, max_model_len=641)

    assert [(each.max_positions, each.page_count) for each in on_each(2, plan)] == 2 * [(640, 10)]
    on_each(2, refused)
