"""How memory is shared between pages and slots, at Qwen3-Coder-Next's sizes."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from monolane.backends import BackendOptions, capacity
from monolane.errors import MonolaneError
from tests.support.shapes import model_of

GB = 10**9
TOKEN_BYTES = 12 * 2 * 2 * 256 * 2
SLOT_BYTES = 36 * (32 * 128 * 128 + 8192 * 4) * 4
MODEL = model_of("Qwen3-Coder-Next-FP8")


@pytest.fixture
def plan(monkeypatch):
    def plan(free_gb, **options):
        """Beside 80 GB of weights and 2 GB to work in."""
        monkeypatch.setattr(capacity, "free_bytes", lambda device: int(free_gb * GB))
        return capacity.plan_capacity(MODEL, torch.bfloat16, BackendOptions(**options), torch.device("cuda"), 80 * GB)

    return plan


@pytest.mark.parametrize(
    ("case", "slots", "positions"),
    [
        ({"free_gb": 84}, 8, 55_000),
        ({"free_gb": 140, "kv_cache_gb": 2}, 8, 55_000),
        ({"free_gb": 84, "max_model_len": 70_000}, 3, 70_000),
        ({"free_gb": 84, "max_model_len": 2048}, 22, 2048),
    ],
)
def test_pages_and_slots_share_two_gigabytes(plan, case, slots, positions):
    result = plan(**case)
    assert (result.state_slots, result.max_positions) == (slots, pytest.approx(positions, rel=0.01))
    assert 1.999 * GB < result.page_count * 16 * TOKEN_BYTES + slots * SLOT_BYTES <= 2 * GB


def test_ample_memory_gives_four_contexts_and_dozens_of_snapshots(plan):
    result = plan(140)
    assert (result.max_positions, result.page_count, result.state_slots) == (262144, 4 * 262144 // 16, 49)


def test_throughput_mode_has_slots_for_a_batch_where_memory_allows(plan):
    ample, scarce = (plan(free_gb, performance_mode="throughput") for free_gb in (140, 84))
    assert ample.state_slots > 2 * BackendOptions(performance_mode="throughput").max_batch
    assert (ample.page_count, scarce) == (plan(140).page_count, plan(84))


def test_a_refusal_counts_the_slots(plan):
    with pytest.raises(MonolaneError, match=r"needs 82\.24 GB .* 0\.24 GB of recurrent state.* 82\.10 GB is free$"):
        plan(82.1)
    with pytest.raises(MonolaneError, match=r"too small: one page with the recurrent state needs 0\.24 GB"):
        plan(140, kv_cache_gb=0.2)


@pytest.mark.parametrize(("length", "sequences"), [(400, 1), (400, 8), (33_000, 1), (33_000, 8)])
def test_a_benchmark_gets_the_pages_and_slots_that_it_budgets_for(plan, length, sequences):
    pages = (length // 16 + 4) * sequences
    budget_bytes = MODEL.cache_sizes(torch.bfloat16, length).budget_bytes(pages, 2 * sequences)
    result = plan(140, max_model_len=length, kv_cache_gb=budget_bytes / GB)
    assert result.page_count >= pages
    assert result.state_slots >= 2 * sequences


def test_the_rope_table_of_a_million_positions_is_not_taken_from_the_working_memory(monkeypatch):
    monkeypatch.setattr(capacity, "free_bytes", lambda device: 120 * GB)
    model = replace(MODEL, max_positions=1 << 20)
    result = capacity.plan_capacity(model, torch.bfloat16, BackendOptions(), torch.device("cuda"), 80 * GB)
    (table,) = (rope.table(result.max_positions, torch.device("meta")) for rope in model.ropes)
    cache_bytes = result.page_count * 16 * TOKEN_BYTES + result.state_slots * SLOT_BYTES
    assert table.nbytes > GB and 40 * GB - cache_bytes - table.nbytes > 1.5 * GB


def test_window_layers_nearly_halve_the_cache_of_gpt_oss():
    sizes, token_bytes = model_of("gpt-oss-120b").cache_sizes(torch.bfloat16), 36 * 2 * 8 * 64 * 2
    assert 0.5 < sizes.size_bytes(sizes.context_pages, 0) / (131072 * token_bytes) < 0.54
    assert 0.5 < sizes.default_bytes / (4 * 131072 * token_bytes) < 0.525


def test_layers_with_a_window_and_without_draw_on_one_pool_where_their_pages_are_alike():
    def pools_of(shape):
        sizes = model_of(shape).cache_sizes(torch.bfloat16)
        pools = sizes.allocate(sizes.capacity(200, 0), torch.device("meta")).values()
        assert sum(pool.nbytes for pool in set(pools)) == sizes.size_bytes(200, 0)
        return len(pools), len(set(pools))

    assert (pools_of("gpt-oss-20b"), pools_of("Laneformer-2B")) == ((2, 1), (2, 2))


def test_a_share_of_the_gpu_is_filled_unless_the_cache_has_a_size(plan, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 150 * GB))
    result = plan(140, gpu_memory_utilization=0.8)
    assert result.page_count * 16 * TOKEN_BYTES + result.state_slots * SLOT_BYTES == pytest.approx(38 * GB, rel=1e-4)
    assert plan(140, gpu_memory_utilization=0.5, kv_cache_gb=2) == plan(140, kv_cache_gb=2)
    with pytest.raises(MonolaneError, match=r"75\.00 GB is free under gpu_memory_utilization=0\.5"):
        plan(140, gpu_memory_utilization=0.5)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_gpu_that_shares_the_memory_of_its_host_may_count_on_the_file_cache(monkeypatch):
    """DGX Spark, just after a download: the driver finds next to nothing free."""
    card = SimpleNamespace(is_integrated=True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1000, 128 * GB))
    host_bytes = capacity.free_bytes(torch.device("cpu"))
    assert capacity.free_bytes(torch.device("cuda")) == pytest.approx(host_bytes, rel=0.5)
    card.is_integrated = False
    assert capacity.free_bytes(torch.device("cuda")) == 1000
