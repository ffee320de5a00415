"""Whole programs that lead: a script, and a command under torchrun."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from monolane import LLM
from tests.ranks.rig import exactly, followers_of, soon
from tests.support.checkpoints import write_checkpoint
from tests.support.scripted import write_tokenizer

FLAGS = ["--backend", "torch", "--dtype", "float32", "--kv-cache-gb", "0.01", "--tensor-parallel-size", "2"]
ON_CPUS = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}

# It has no `__main__` guard, and a process group of its own.
SCRIPT = """
import signal, sys, time, torch, torch.distributed as dist
from monolane import LLM, SamplingParams
signal.signal(signal.SIGINT, signal.default_int_handler)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
llm = LLM(sys.argv[1], "torch", "float32", kv_cache_gb=0.01, tensor_parallel_size=2)
try:
    print("ready", flush=True)
    llm.generate("Hi", SamplingParams(ignore_eos=True))
except KeyboardInterrupt:
    dist.all_reduce(total := torch.ones(()))
    print([total.item(), llm.generate("Hi", SamplingParams(temperature=0, max_tokens=6)).token_ids], flush=True)
llm.generate("Hi", SamplingParams(ignore_eos=True))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory, smollm2):
    folder = tmp_path_factory.mktemp("llama")
    return write_checkpoint(folder, vocab_size=write_tokenizer(folder, smollm2))


@pytest.fixture(scope="module")
def expected(folder):
    with LLM(folder, "torch", "float32", kv_cache_gb=0.01) as llm:
        return llm.generate("Hi", exactly(6))


@contextmanager
def running(*arguments, **variables):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = ON_CPUS | {"GLOO_SOCKET_IFNAME": "lo"} | variables
    with subprocess.Popen(
        [sys.executable, *arguments], **pipes, text=True, env=environment, process_group=0
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def files_in_use(pid):
    """Those that it maps or has open, as far as they have a name."""
    return Path(f"/proc/{pid}/maps").read_text() + " ".join(map(os.path.realpath, Path(f"/proc/{pid}/fd").iterdir()))


@pytest.mark.slow
def test_ctrl_c_spares_the_followers_and_the_leaders_death_leaves_nothing(folder, expected, tmp_path):
    with running("-c", SCRIPT, folder, TMPDIR=str(tmp_path)) as leader:
        assert "ready\n" in iter(leader.stdout.readline, "")
        (follower,) = followers_of(leader.pid)
        os.killpg(leader.pid, signal.SIGINT)
        assert json.loads(leader.stdout.readline()) == [1, expected.token_ids]
        assert "/dev/shm" not in files_in_use(follower) + files_in_use(leader.pid)
        leader.kill()
        assert soon(lambda: not followers_of(leader.pid), patience_s=2)
        assert leader.stderr.read() == ""
    assert [path for path in tmp_path.iterdir() if not path.name.startswith("torchinductor")] == []


@pytest.mark.slow
def test_under_torchrun_one_rank_reads_and_prints_and_all_exit_cleanly(folder, expected):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    torchrun += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    command = [
        "-m",
        "monolane",
        "--",
        "generate",
        folder,
        "-",
        "--raw",
        "--json",
        "--temperature",
        "0",
        "--max-tokens",
        "6",
    ]
    with running(*torchrun, *command, *FLAGS) as process:
        output, errors = process.communicate("Hi", timeout=120)
    assert process.returncode == 0, errors
    (answer,) = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
    assert answer["token_ids"] == expected.token_ids
    assert errors.count("torch on 2 x CPU") == 1


# Both ranks are on one GPU. The leader's context does not outlive its kernel, so this needs a process of its own.
DEATH_IN_DECODE = """
import os, signal, sys, monolane.backends
from monolane import LLM, MonolaneError, SamplingParams
monolane.backends.devices_for = lambda ranks, first: [first] * ranks
with LLM(sys.argv[1], "cuda", kv_cache_gb=0.01, tensor_parallel_size=2) as llm:
    endless = llm.stream([1, 2, 3], SamplingParams(ignore_eos=True))
    next(endless)
    os.kill(llm._pipeline.engine.backend.supervisor.processes[0].pid, signal.SIGKILL)
    print("killed", flush=True)
    try:
        list(endless)
    except MonolaneError as error:
        print(error)
"""


@pytest.mark.gpu
def test_a_rank_that_dies_in_decode_frees_the_gpu_before_the_kernels_own_time_limit(tmp_path):
    folder = write_checkpoint(tmp_path, num_hidden_layers=1, head_dim=64)
    with subprocess.Popen([sys.executable, "-c", DEATH_IN_DECODE, folder], stdout=subprocess.PIPE, text=True) as leader:
        try:
            assert "killed\n" in iter(leader.stdout.readline, "")
            assert leader.wait(timeout=8) == 0
            assert leader.stdout.read().startswith("rank 1 ")
        finally:
            leader.kill()
