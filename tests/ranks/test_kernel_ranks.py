"""The kernel in two processes that write into each other's memory, against both ranks in one process.

On a GPU the two share one card, through the handles that users' ranks exchange, and talk over gloo.
"""

import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np
import pytest
import torch

from monolane import LLM
from monolane.backends import BackendOptions
from monolane.backends.kernel import KernelBackend
from monolane.bench.measure import generate, profile
from monolane.check.compare import check, forced_logits
from monolane.check.compare_drafts import Dictation, check_drafts
from monolane.checkpoint.folder import Checkpoint
from monolane.engine import Engine, Request
from monolane.errors import DeviceLostError
from monolane.kernel.sim import Simulator
from monolane.models import describe
from monolane.sampling import Sampling
from tests.ranks.rig import PATIENCE_S, exactly, follower_of, reaped, shared, soon
from tests.support.checkpoints import write_checkpoint
from tests.support.drafters import add_mtp, write_drafter
from tests.support.kernel import BACKENDS, open_machine

pytestmark = pytest.mark.slow

VOCAB = 320
PROMPT = random.Random(0).choices(range(VOCAB), k=20)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"), vocab_size=VOCAB, num_hidden_layers=1, head_dim=64)


@pytest.fixture(scope="module", params=BACKENDS)
def machine(request):
    return request.param


@pytest.fixture(scope="module")
def pairs(folder, machine):
    def open_llm():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("monolane.backends.devices_for", lambda ranks, first: [first] * ranks)
            return LLM(folder, machine, kv_cache_gb=0.01, tensor_parallel_size=2, prefix_cache=False)

    with shared(open_llm) as get:
        yield get


@pytest.fixture(scope="module")
def together(folder, machine, pairs):
    """The engine that has both ranks in this process. It compiles while the pair's follower starts."""
    checkpoint, options = Checkpoint.open(folder), BackendOptions(kv_cache_gb=0.01, tensor_parallel_size=2)
    with ThreadPoolExecutor(1) as thread:
        runner = open_machine(machine, sms=2 * Simulator().target.sms)  # so that each rank has a process's SMs
        model = describe(checkpoint)
        loading = thread.submit(KernelBackend, runner, model, checkpoint.tensors, torch.bfloat16, options)
        pairs()
    engine = Engine(loading.result(), prefix_cache=False)
    yield engine
    engine.close()


@pytest.fixture
def two(pairs):
    return pairs()


def answer(engine, **request):
    updates, tokens = SimpleQueue(), []
    engine.submit(Request(prompt=PROMPT, **request), updates.put)
    while True:
        update = updates.get(timeout=120)
        assert update.error is None
        tokens += [token.id for token in update.tokens]
        if update.finish:
            return tokens


class Alternating:
    """Allows a few tokens of one rank's half of the vocabulary, then of the other's. The third mask is late."""

    def __init__(self):
        self.count = 0

    def mask(self, wait_s):
        time.sleep(0.2 if self.count == 2 else 0)
        words = np.zeros(VOCAB // 32, dtype=np.int32)
        words[(1, 8)[self.count % 2]] = 0xFFFF
        return words

    def accept(self, token_id):
        self.count += 1


def test_the_leader_gets_the_logits_of_both_ranks(two, together, machine):
    ours, theirs = (forced_logits(engine, PROMPT, 4) for engine in (two._pipeline.engine, together))
    if machine == "sim":  # on a GPU the ranks have half as many SMs in one process, and so sum in another order
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    assert check(two._pipeline.checkpoint, two._pipeline.engine, PROMPT, 8).passed


def test_a_sampled_answer_is_one_launch_with_the_same_tokens(two, together):
    engine, sampling = two._pipeline.engine, Sampling(temperature=1, top_k=40, presence_penalty=0.5, seed=3)
    before = engine.backend.kernel.launches
    assert answer(engine, sampling=sampling, max_tokens=6) == answer(together, sampling=sampling, max_tokens=6)
    assert engine.backend.kernel.launches == before + 1


def test_the_leaders_masks_reach_both_kernels(two, together):
    ours, theirs = (
        answer(engine, sampling=Sampling(), max_tokens=4, constraint=Alternating())
        for engine in (two._pipeline.engine, together)
    )
    assert ours == theirs
    assert [token // 16 for token in ours] == [2, 16, 2, 16]


def test_speculation_is_switched_on_both_ranks(two):
    params = exactly(6, logit_bias={7: 100})
    plain = generate(two._pipeline, [7] * 12, params, speculate=False)
    drafted = two.generate([7] * 12, params)
    assert plain.token_ids == drafted.token_ids == [7] * 6
    assert plain.stats.accepted_tokens == 0 < drafted.stats.accepted_tokens


@pytest.mark.parametrize("kind", ["mtp", "dflash2"])
def test_both_ranks_draft_together(kind, machine, tmp_path, monkeypatch):
    monkeypatch.setattr("monolane.backends.devices_for", lambda ranks, first: [first] * ranks)
    model = add_mtp(write_checkpoint(tmp_path, "qwen3_5", num_hidden_layers=2))
    drafter = None if kind == "mtp" else write_drafter(model, kind)
    with LLM(model, machine, kv_cache_gb=0.01, tensor_parallel_size=2, draft_model=drafter) as llm:
        pipeline = llm._pipeline
        (result,) = check_drafts(pipeline.checkpoint, pipeline.draft, pipeline.engine, [Dictation(PROMPT, 8, 2.5)])
    assert pipeline.info.drafter == kind
    assert result.passed, result


def test_a_stop_ends_both_kernels_and_the_next_run_is_in_step(two, together):
    endless = two.stream(PROMPT, exactly(2000))
    next(endless)
    endless.close()
    assert two.generate(PROMPT, exactly(3)).token_ids == answer(together, sampling=Sampling(), max_tokens=3)


@pytest.mark.gpu
def test_a_profile_runs_on_both_ranks(two, machine):
    if machine == "sim":
        pytest.skip("it would compile another simulator")
    assert sum(phase.work_us for phase in profile(two._pipeline, 8, 4)) > 0


def test_a_rank_that_dies_in_decode_ends_the_leaders_kernel(two, machine):
    if machine == "cuda":
        pytest.skip("ending the kernel would cost the tests their CUDA context")
    pid, backend = follower_of(two), two._pipeline.engine.backend
    runs, launch = [], backend._own.decode
    backend._own.decode = lambda jobs: runs.append(launch(jobs)) or runs[-1]
    endless = two.stream(PROMPT, exactly(2000))
    next(endless)
    os.kill(pid, signal.SIGKILL)
    start_s = time.monotonic()
    with pytest.raises(DeviceLostError, match=rf"^rank 1 \(process {pid}\) was ended by signal 9"):
        list(endless)
    assert time.monotonic() - start_s < PATIENCE_S
    assert runs[-1].over
    assert soon(lambda: reaped(pid))
