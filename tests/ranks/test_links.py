"""Links between ranks that lose or garble values, and what a failing rank leaves to go on. Threads are the ranks."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe
from types import SimpleNamespace

import pytest
import torch

from monolane.backends.protocol import BackendInfo
from monolane.errors import DeviceLostError, MonolaneError
from monolane.kernel import hiprtc, nvrtc
from monolane.kernel.hiprtc import library_path
from monolane.ranks.exchange_check import STORE_SOURCE, check_exchange
from monolane.ranks.group import Group, Rendezvous
from monolane.ranks.leader import TorchLeader
from monolane.ranks.messages import cause_of
from monolane.ranks.processes import Child, Process
from monolane.ranks.supervisor import Supervisor

CPU = torch.device("cpu")


def verdicts(count, spoil=lambda group: None, direct=True):
    """Each rank's. `spoil` changes the group of rank 1."""
    rendezvous = Rendezvous.hosted([CPU] * count)

    def rank(index):
        group = Group(rendezvous, index)
        if index == 1:
            spoil(group)
        try:
            return check_exchange(group, CPU, direct=direct)
        except MonolaneError as error:
            return str(error)

    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(rank, range(count)))


def lose_stores_to_rank_0(group):
    share, group.void = group.share, torch.empty(1 << 20, dtype=torch.uint8)

    def misdirected(size_bytes, device):
        memory, addresses = share(size_bytes, device)
        return memory, [group.void.data_ptr(), *addresses[1:]]

    group.share = misdirected


def flip_a_bit_of_sums(group):
    add = group.add
    group.add = lambda values: add(values) ^ 1


@pytest.mark.parametrize("count", [2, 8])
def test_sound_links_pass_the_check(count):
    assert verdicts(count) == [None] * count


def test_stores_that_do_not_arrive_fail_the_kernels_check_alone():
    first, second = verdicts(2, lose_stores_to_rank_0)
    assert ("what rank 1 stores in the memory of rank 0 does not arrive" in first, second) == (True, None)
    assert verdicts(2, lose_stores_to_rank_0, direct=False) == [None, None]


def test_a_wrong_collective_fails_the_check():
    assert "collectives between the ranks are wrong" in verdicts(2, flip_a_bit_of_sums, direct=False)[1]


def test_a_first_exchange_that_hangs_ends_the_start(monkeypatch):
    monkeypatch.setattr("monolane.ranks.supervisor._RENDEZVOUS_S", 0.2)
    monkeypatch.setattr("monolane.ranks.processes._GRACE_S", 0.01)
    rendezvous, (ours, _theirs) = Rendezvous.hosted([CPU] * 2), Pipe()
    with subprocess.Popen(["sleep", "30"]) as sleeper, ThreadPoolExecutor(1) as thread:
        supervisor, silent = Supervisor([Process(1, sleeper.pid, ours)]), thread.submit(Group, rendezvous, 1)
        thread.submit(lambda: (sleeper.wait(), silent.result().close()))  # as its process's end would
        with pytest.raises(DeviceLostError, match=r"first exchange did not end within 0.2 s: an IOMMU"):
            supervisor.join_group(rendezvous)
        supervisor.close()
    assert sleeper.returncode == -9


@pytest.mark.parametrize(("compiler", "architecture"), [(nvrtc, "sm_90a"), (hiprtc, "gfx942")])
def test_the_checks_stores_compile_for_a_gpu(compiler, architecture):
    if compiler is hiprtc and not library_path():
        pytest.skip("no hipRTC")
    assert b"entry" in compiler.build(STORE_SOURCE, architecture).binary


@pytest.mark.parametrize(
    ("device", "note", "label"),
    [
        ("cuda", None, "cuda on 2 x H200 (not yet run on several GPUs)"),
        ("cuda", "own note", "cuda on 2 x H200 (own note; not yet run on several GPUs)"),
        ("cpu", None, "cuda on 2 x H200"),
    ],
)
def test_several_gpus_are_labelled_as_untried(device, note, label):
    sizes = dict.fromkeys(("vocab", "max_jobs", "prefill_tokens"), 1)
    sizes["capacity"] = SimpleNamespace(offloadable_bytes=0, offloaded=False)
    info = BackendInfo(name="cuda", device_name="H200", bandwidth_bytes_per_s=None, note=note, **sizes)
    own = SimpleNamespace(info=info, device=torch.device(device), dtype=None, network=None)
    assert str(TorchLeader(own, SimpleNamespace(close=lambda: None), SimpleNamespace(count=2)).info) == label


def test_an_nccl_error_keeps_its_cause_in_one_line_and_loses_its_stack():
    lines = [
        "NCCL error in: NCCLUtils.cpp:77, unhandled system error, NCCL version 2.28.9",
        "ncclSystemError: a system call failed. " + "Detail. " * 500,
        "Last error:",
        "Error while creating shared memory segment /dev/shm/nccl-abc (size 9637888)",
        "Exception raised from create at NCCLUtils.cpp:77 (most recent call first):",
        "frame #0: c10::Error::Error",
    ]
    cause = cause_of(RuntimeError("\n".join(lines)))
    assert cause.startswith(f"RuntimeError: {lines[0]}")
    assert all(part in cause for part in (lines[3], "--shm-size"))
    assert ("frame" in cause, "\n" in cause, len(cause) < 1200) == (False, False, True)


def test_all_that_a_follower_prints_is_logged_under_its_rank(tmp_path, monkeypatch, caplog, capfd):
    program = tmp_path / "python"
    program.write_text("#!/bin/sh\necho 'NCCL INFO 100%s'\nprintf 'bad \\377\\nlast words' >&2\nexit 3\n")
    program.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(program))
    monkeypatch.setattr("monolane.ranks.processes._GRACE_S", 30)
    assert Child(1).exit_reason() == "exited with status 3: last words"
    assert caplog.messages == ["rank 1: NCCL INFO 100%s", "rank 1: bad \ufffd", "rank 1: last words"]
    assert capfd.readouterr().out == ""
