"""Collectives and the watch over them. Threads stand in for the processes, since a group does not mind."""

import ctypes
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe

import pytest
import torch

from monolane.errors import DeviceLostError
from monolane.ranks.exchange_check import check_exchange
from monolane.ranks.group import Group, Rendezvous
from monolane.ranks.processes import Process
from monolane.ranks.supervisor import Supervisor

CPU = torch.device("cpu")


def in_each(count, work):
    rendezvous = Rendezvous.hosted([CPU] * count)
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(lambda index: work(Group(rendezvous, index)), range(count)))


def join(rendezvous, index):
    check_exchange(group := Group(rendezvous, index), CPU, direct=rendezvous.direct)
    return group


def test_every_rank_gets_the_same_sum_and_all_the_parts():
    parts = torch.randn(4, 5, 300, generator=torch.Generator().manual_seed(0))

    @torch.inference_mode()
    def work(group):
        own = parts[group.index].clone().T
        return torch.stack(group.gather(own)), group.add(own), group.least(2**40 - group.index)

    results = in_each(4, work)
    for gathered, total, least in results:
        assert torch.equal(gathered, parts.mT)
        assert torch.equal(total, results[0][1])
        torch.testing.assert_close(total, parts.sum(dim=0).T)
        assert least == 2**40 - 3


def test_what_one_rank_writes_into_shared_memory_the_other_reads():
    def work(group):
        (own, addresses), (common, address) = group.share(3, CPU), group.share_host(2, CPU)
        ctypes.memset(addresses[1 - group.index], 10 + group.index, 1)
        common[group.index] = 20 + group.index
        group.least(0)
        return own.tolist(), list(ctypes.string_at(address, 2))

    assert in_each(2, work) == [([11, 0, 0], [20, 21]), ([10, 0, 0], [20, 21])]


def test_a_rank_that_runs_but_does_not_come_is_a_stall_only_in_a_collective_after_the_load(monkeypatch):
    monkeypatch.setattr("monolane.ranks.supervisor.STALL_S", 0.3)
    monkeypatch.setattr("monolane.ranks.supervisor._TICK_S", 0.02)
    monkeypatch.setattr("monolane.ranks.processes._GRACE_S", 0.1)
    rendezvous, (ours, _theirs) = Rendezvous.hosted([CPU] * 2), Pipe()
    with subprocess.Popen(["sleep", "30"]) as sleeper, ThreadPoolExecutor(1) as thread:
        supervisor, joining = Supervisor([Process(1, sleeper.pid, ours)]), thread.submit(join, rendezvous, 1)
        leader, follower = supervisor.join_group(rendezvous), joining.result()
        thread.submit(lambda: time.sleep(0.6) or follower.least(1))
        with supervisor.in_lockstep():
            assert leader.least(2) == 1
        supervisor.loaded = True
        time.sleep(0.6)
        supervisor.check()
        thread.submit(lambda: (sleeper.wait(), follower.close()))  # as its process's end would
        with (
            pytest.raises(DeviceLostError, match=r"^rank 1 .* stalled: the others have waited"),
            supervisor.in_lockstep(),
        ):
            leader.least(0)
    assert sleeper.returncode == -9
