"""What is refused at the start, and what goes wrong before the model has loaded."""

import gc
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

from monolane import LLM, MonolaneError
from monolane.backends import BackendOptions, open_backend
from monolane.checkpoint.folder import Checkpoint
from monolane.cli import app
from monolane.models import describe
from monolane.ranks.devices import devices_for
from tests.ranks.rig import PATIENCE_S, exactly, follower_of, followers_of, reaped, soon
from tests.support.checkpoints import write_checkpoint

needs_devices = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="the torch backend needs two GPUs, or none")

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def no_process(monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("a process was started"))


@pytest.mark.parametrize("size", [0, 3, 16, -2, 2.0, True, "2", None])
def test_other_sizes_are_refused(size):
    with pytest.raises(MonolaneError, match="tensor_parallel_size must be one of 1, 2, 4, 8"):
        LLM("never-opened", tensor_parallel_size=size)


@pytest.mark.parametrize(
    "command", [["generate", "m", "Hi"], ["chat", "m"], ["serve", "m", "--port", "0"], ["bench", "m"], ["check", "m"]]
)
def test_every_command_takes_the_flag(command):
    result = CliRunner().invoke(app, [*command, "--tensor-parallel-size", "3"])
    assert (result.exit_code, result.stderr) == (1, "error: tensor_parallel_size must be one of 1, 2, 4, 8, not 3\n")


def test_a_size_that_does_not_divide_the_model_starts_no_process(folder, no_process):
    with pytest.raises(MonolaneError, match="4 attention heads"):
        LLM(folder, tensor_parallel_size=8)


@pytest.mark.parametrize(
    ("world", "cause"),
    [
        ({"WORLD_SIZE": "4"}, "tensor_parallel_size is 2, but this is RANK 0 of torchrun's WORLD_SIZE 4"),
        ({"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}, "one node"),
        ({"WORLD_SIZE": "2", "RANK": "1"}, "one node"),
        ({"WORLD_SIZE": "two"}, "WORLD_SIZE must be a whole number"),
    ],
)
def test_a_torchrun_of_another_shape_is_refused_but_may_run_unsharded_models(folder, monkeypatch, world, cause):
    for name, value in ({"RANK": "0", "LOCAL_RANK": "0"} | world).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(MonolaneError, match=cause):
        LLM(folder, tensor_parallel_size=2)
    with LLM(folder, "torch", kv_cache_gb=0.01) as llm:
        assert len(llm.generate([1], exactly(2)).token_ids) == 2


@pytest.fixture
def node(monkeypatch):
    """Six like cards, of which the last two have no peer access, and an odd one."""
    names = ["H200"] * 6 + ["A100"]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(names))
    monkeypatch.setattr(torch.cuda, "get_device_name", names.__getitem__)
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda one, other: max(one, other) < 4)


def test_ranks_take_the_gpus_from_the_current_one_on(node):
    assert devices_for(2, torch.device("cuda", 2)) == [torch.device("cuda", 2), torch.device("cuda", 3)]
    assert devices_for(2, torch.device("cuda", 4)) == [torch.device("cuda", 4), torch.device("cuda", 5)]


@pytest.mark.parametrize(
    ("ranks", "first", "cause"),
    [
        (8, 0, "needs 8 GPUs, but PyTorch sees 7"),
        (2, 5, "GPUs of one kind, but GPU 5 is H200, GPU 6 is A100"),
    ],
)
def test_gpus_that_cannot_work_as_one_are_refused(node, ranks, first, cause):
    with pytest.raises(MonolaneError, match=cause):
        devices_for(ranks, torch.device("cuda", first))


@pytest.mark.parametrize(("number", "cause"), [(signal.SIGKILL, "was ended by signal 9"), (signal.SIGSTOP, "stalled")])
def test_a_rank_that_dies_or_stops_while_starting_takes_the_others_with_it(folder, monkeypatch, number, cause):
    monkeypatch.setattr("monolane.ranks.supervisor._STOPPED_S", 0.3)
    earlier = set(followers_of())
    with ThreadPoolExecutor(1) as thread:
        opening = thread.submit(LLM, folder, "sim", tensor_parallel_size=4)
        assert soon(lambda: len(set(followers_of()) - earlier) == 3)
        victim, *others = set(followers_of()) - earlier
        os.kill(victim, number)
        with pytest.raises(MonolaneError, match=rf"^rank [123] \(process {victim}\) .*{cause}"):
            opening.result(PATIENCE_S)
    assert all(map(reaped, [victim, *others]))


@needs_devices
def test_an_error_in_a_followers_load_alone_is_the_one_error(folder, tmp_path, capfd, monkeypatch):
    checkpoint = Checkpoint.open(folder)
    model, earlier = describe(checkpoint), followers_of()
    monkeypatch.setattr(Checkpoint, "for_another_process", lambda self: replace(self, folder=tmp_path))
    capfd.readouterr()
    with pytest.raises(MonolaneError, match=r"^rank 1 \(process \d+\) failed: .*safetensors is missing[^\n]*$"):
        open_backend(checkpoint, model, BackendOptions(backend="torch", tensor_parallel_size=2))
    assert followers_of() == earlier
    assert capfd.readouterr() == ("", "")


@needs_devices
def test_a_quantised_model_from_a_bare_config_runs_and_its_ranks_end_when_it_is_dropped(folder):
    settings = {"dtype": "float32", "kv_cache_gb": 0.01, "quantization": "int4", "random_weights": True}
    one, two = (LLM(folder / "config.json", "torch", **settings, tensor_parallel_size=size) for size in (1, 2))
    assert two.generate([1, 2, 3], exactly(8)).token_ids == one.generate([1, 2, 3], exactly(8)).token_ids
    pid = follower_of(two)
    del one, two
    gc.collect()
    assert reaped(pid)
