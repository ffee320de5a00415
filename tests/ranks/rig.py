"""Models over several real processes. Each costs seconds of imports, so tests share them until one kills them."""

import os
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from monolane import SamplingParams

PATIENCE_S = 10  # for a fault to be reported, and for the processes to go


def exactly(tokens, **more):
    return SamplingParams(**{"temperature": 0, "max_tokens": tokens, "ignore_eos": True, **more})


@contextmanager
def shared(open_llm):
    """Gives a function that gives one LLM again and again, and a new one if that has lost its ranks."""
    opened = []

    def get():
        if not opened or opened[-1]._pipeline.engine.status().lost:
            opened.append(open_llm())
        return opened[-1]

    try:
        yield get
    finally:
        for llm in opened:
            llm.close()


def followers_of(leader_pid=None):
    """Found as `ps` would find them."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            *_, module, _, leader, _ = [b""] * 4 + (folder / "cmdline").read_bytes().split(b"\0")
            if (module, leader) == (b"monolane.ranks", b"%d" % (leader_pid or os.getpid())):
                found.append(int(folder.name))
    return found


def follower_of(llm):
    (process,) = llm._pipeline.engine.backend.supervisor.processes
    return process.pid


def reaped(pid):
    return not Path(f"/proc/{pid}").exists()


def soon(condition, patience_s=PATIENCE_S):
    """The condition's first true value, or else its last."""
    deadline_s = time.monotonic() + patience_s
    while not (value := condition()) and time.monotonic() < deadline_s:
        time.sleep(0.01)
    return value
