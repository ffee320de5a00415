"""Each kind of block under other cards' warps, stream and limits. `make test-cards` runs the other files so, too."""

import pytest
import torch

from monolane.checkpoint.folder import Checkpoint
from monolane.sampling import Sampling
from tests.support.checkpoints import write_checkpoint
from tests.support.kernel import (
    assert_within_the_bound,
    decode,
    finish_all,
    free_pages,
    new_job,
    open_kernel,
    prefilled,
    random_tokens,
    twin,
)
from tests.support.laneformer import write_laneformer

WIDE = {"hidden_size": 192, "intermediate_size": 1104, "num_attention_heads": 6, "head_dim": 64, "num_hidden_layers": 1}
LANES = {"num_lanes": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "lm_head_type": "replicate"}

# (the simulator, the checkpoint, its quantisation)
CASES = {
    "mi300x_int4": ("sim_as_mi300x", lambda at: write_checkpoint(at, dtype=torch.float16, **WIDE), "int4"),
    "mi300x_fp8_experts_and_state": (
        "sim_as_mi300x",
        lambda at: write_checkpoint(at, "qwen3_next", head_dim=256),
        "fp8",
    ),
    "mi300x_lanes": ("sim_as_mi300x", lambda at: write_laneformer(at, **LANES), None),
    "rtx4090": ("sim_as_rtx4090", lambda at: write_checkpoint(at, "qwen3", **WIDE), None),
}


@pytest.fixture(scope="module", params=CASES)
def loaded(request, tmp_path_factory):
    machine, write, quantization = CASES[request.param]
    checkpoint = Checkpoint.open(write(tmp_path_factory.mktemp("model")))
    checkpoint = checkpoint.quantized(quantization) if quantization else checkpoint
    backend = open_kernel(checkpoint, machine)
    return checkpoint, backend, [(0, 1), (2, 3)] if backend.info.capacity.state_slots else [None, None]


def test_the_logits_are_within_the_bound(loaded):
    """The positions go from one split to several."""
    checkpoint, backend, slots = loaded
    assert_within_the_bound(checkpoint, backend, 504, 16, slots=slots[0])


def test_a_wide_pass_has_the_bits_of_a_narrow_one_and_the_hosts_tokens(loaded):
    _, backend, slots = loaded
    sampling = Sampling(temperature=2.0, top_k=30, top_p=0.8, seed=3)
    prompts = [random_tokens(backend, length, length) for length in (70, 9)]
    made, alone = decode(
        backend, prompts[1], prefilled(backend, prompts[1], 3, slots=slots[1]), 3, sampling, slots=slots[1]
    )
    assert [token.id for token in made] == twin(prompts[1], made, alone, sampling)

    free = free_pages(backend)
    jobs = [
        new_job(backend, prompt, prefilled(backend, prompt, 3, free, own), 3, sampling, slots=own)
        for prompt, own in zip(prompts, slots, strict=True)
    ]
    assert finish_all(backend.decode(jobs))[1] == made
    assert torch.equal(jobs[1].logits, alone)
