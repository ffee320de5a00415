"""Ranks and lanes in one launch, each on its own SMs. In the simulator their words arrive late and out of order."""

import random

import pytest
import torch

from monolane.checkpoint.folder import Checkpoint
from monolane.sampling import Sampling
from tests.support.checkpoints import write_checkpoint
from tests.support.kernel import (
    MACHINES,
    assert_within_the_bound,
    decode,
    finish,
    finish_all,
    free_pages,
    mask_of,
    new_job,
    open_kernel,
    prefilled,
    random_tokens,
    twin,
)
from tests.support.laneformer import write_laneformer
from tests.support.quantized import write_quantized

EIGHT_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 32}
WINDOWS = {"sliding_window": 24, "swa_layers": [0, 1], "hidden_size": 128}
FOUR_LANES = WINDOWS | {"num_lanes": 4, "num_attention_heads": 4, "num_key_value_heads": 4, "lm_head_type": "replicate"}

# (ranks, SMs in the simulator, the checkpoint)
CASES = {
    "two_ranks_with_recurrent_state": (2, 4, lambda at: write_checkpoint(at, "qwen3_next")),
    "two_ranks_with_a_shared_expert_in_another_format": (
        2,
        16,  # some have no tile of the routed experts
        lambda at: write_quantized(
            at,
            "ct-nvfp4",
            "qwen3_5_moe",
            others={"shared_expert": "w8a16-64"},
            moe_intermediate_size=16,
            shared_expert_intermediate_size=176,
        ),
    ),
    "four_ranks_that_cut_mxfp4_blocks": (
        4,
        4,
        lambda at: write_quantized(at, "mxfp4", "gpt_oss", hidden_size=96, intermediate_size=352, **EIGHT_HEADS),
    ),
    "eight_ranks_with_a_ragged_tied_table": (
        8,
        8,
        lambda at: write_checkpoint(
            at, vocab_size=331, tie_word_embeddings=True, attention_bias=True, mlp_bias=True, **EIGHT_HEADS
        ),
    ),
    "eight_lanes_that_score_their_own_tokens": (
        1,
        8,
        lambda at: write_laneformer(
            at, lm_head_type="vocab_parallel", broadcast_delay=2, num_hidden_layers=5, **WINDOWS
        ),
    ),
    "lanes_on_two_ranks_with_the_mean_of_their_norms": (
        2,
        8,
        lambda at: write_laneformer(at, replicated_rmsn_scale=False, use_attention_comm=False, **FOUR_LANES),
    ),
    "lanes_that_exchange_early_and_sum_at_the_head": (
        4,
        4,
        lambda at: write_laneformer(at, pre_norm_lane_agg=True, use_early_comm=True, **FOUR_LANES),
    ),
}
# The cases that `make test` runs. The others are left to `make test-slow`.
QUICK = {
    "two_ranks_with_recurrent_state",
    "eight_ranks_with_a_ragged_tied_table",
    "eight_lanes_that_score_their_own_tokens",
}


@pytest.fixture(scope="module", params=MACHINES)
def machine(request):
    return request.param


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in CASES]
)
def case(request):
    return CASES[request.param]


@pytest.fixture(scope="module")
def checkpoint(case, tmp_path_factory):
    return Checkpoint.open(case[2](tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def backend(case, checkpoint, machine):
    return open_kernel(checkpoint, machine, ranks=case[0], sms=case[1], shared_kb=80)


def slots_of(backend, job=0):
    return (2 * job, 2 * job + 1) if backend.info.capacity.state_slots else None


def test_the_logits_are_within_the_bound(checkpoint, backend):
    """The positions go from one split to several."""
    positions = 24 if backend.info.name == "sim" else 300
    assert_within_the_bound(checkpoint, backend, 512 - positions // 2, positions, slots=slots_of(backend))


def test_the_shards_elect_the_token_that_the_hosts_sampler_picks(backend):
    sampling = Sampling(temperature=3.0, top_k=40, top_p=0.7, frequency_penalty=-2.0, seed=1, logprobs=2)
    prompt, slots = random_tokens(backend, 20), slots_of(backend)
    made, logits = decode(backend, prompt, prefilled(backend, prompt, 6, slots=slots), 6, sampling, slots=slots)
    assert [token.id for token in made] == twin(prompt, made, logits, sampling)
    for token, row in zip(made, logits.log_softmax(dim=1), strict=True):
        ids = list(dict.fromkeys([token.id, *row.topk(2).indices.tolist()]))
        assert token.logprobs == pytest.approx(dict(zip(ids, row[ids].tolist(), strict=True)), abs=2e-5)


def test_a_mask_reaches_the_last_shard(backend):
    prompt, slots, allowed = random_tokens(backend, 5), slots_of(backend), backend.info.vocab - 2
    pages = prefilled(backend, prompt, 1, slots=slots)
    for _ in range(100):  # on a busy machine the mask can be late
        run = backend.decode([new_job(backend, prompt, pages, 1, masked=True, slots=slots)])
        run.send_mask(0, mask_of(backend, [allowed]))
        if made := finish(run):
            break
    assert [token.id for token in made] == [allowed]


@pytest.mark.slow
def test_a_profile_shows_the_waits_that_are_not_delayed(tmp_path):
    """The simulator stalls shards for whole layers, so the others spend much of their time waiting for them."""
    settings = FOUR_LANES | {"pre_norm_lane_agg": True, "use_early_comm": True, "broadcast_delay": 2}
    backend = open_kernel(write_laneformer(tmp_path, **settings), "sim", sms=8)
    prompt = random_tokens(backend, 10)
    with backend.profile() as profile:
        decode(backend, prompt, prefilled(backend, prompt, 12), 12)
    waits_us = {phase.name: phase.wait_us for phase in profile.phases}
    assert waits_us["shards"] > 0.05 * sum(waits_us.values()), waits_us


def test_drafts_and_neighbours_change_no_bit(backend):
    def start(speculate):
        free, jobs = free_pages(backend), []
        for index, length in enumerate((70, 30)):
            prompt, slots = random.Random(length).choices(range(300), k=length), slots_of(backend, index)
            prompt += prompt[:20]  # what follows is a copy, so it is drafted
            pages = prefilled(backend, prompt, 4, free, slots)
            jobs.append(new_job(backend, prompt, pages, 4, forced=prompt[20:24], slots=slots, speculate=speculate))
        return jobs

    alone = start(False)
    for job in alone:
        finish(backend.decode([job]))
    together = start(True)
    made = finish_all(backend.decode(together))
    assert [sum(token.accepted for token in tokens) for tokens in made] == [2, 2]
    assert all(torch.equal(a.logits, b.logits) for a, b in zip(alone, together, strict=True))
