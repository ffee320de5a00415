"""A build of the simulator that is cut short. A script stands in for g++, and like it works in a child."""

import errno
import signal
import subprocess
import sys
import threading

import pytest

from monolane.errors import MonolaneError
from monolane.kernel.sim import Simulator
from monolane.progress import silent
from monolane.ranks.processes import is_dead
from tests.ranks.rig import soon
from tests.support.checkpoints import write_checkpoint


@pytest.fixture
def worker(tmp_path, monkeypatch):
    """Gives a function that waits for the compiler's child to start, and gives its pid."""
    compiler, note = tmp_path / "c++", tmp_path / "pid"
    compiler.write_text(f'#!/bin/sh\ncase "$*" in *-dM*) exit;; esac\nsleep 100 &\necho $! >{note}\nwait\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("MONOLANE_CACHE", str(tmp_path / "cache"))
    return lambda: int(soon(lambda: note.exists() and note.read_text(), 120))


def test_an_interruption_leaves_no_compiler_running(worker):
    def interrupt():
        worker()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    usual = signal.signal(signal.SIGUSR1, lambda *_: sys.exit())
    try:
        with pytest.raises(SystemExit):
            threading.Thread(target=interrupt).start()
            Simulator().load("", 1, silent)
    finally:
        signal.signal(signal.SIGUSR1, usual)
    assert soon(lambda: is_dead(worker()))


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_server_that_is_ended_while_it_compiles_leaves_no_compiler_running(worker, tmp_path, number, status):
    folder = write_checkpoint(tmp_path / "model", head_dim=64)
    command = [sys.executable, "-m", "monolane", "serve", folder, "--backend", "sim", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            pid = worker()
            server.send_signal(number)
            assert "Traceback" not in server.communicate(timeout=60)[1]
        finally:
            server.kill()
    assert server.returncode == status
    assert soon(lambda: is_dead(pid))


@pytest.mark.parametrize("step", ["tempfile.mkdtemp", "pathlib.Path.write_bytes"])
def test_a_full_disk_is_named(monkeypatch, step):
    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device", "kernel.so")

    monkeypatch.setattr(Simulator, "_compile", lambda *_: b"a binary")
    monkeypatch.setattr(step, refuse)
    with pytest.raises(MonolaneError, match=r"cannot build the simulator .* No space left on device"):
        Simulator().load("", 1, silent)
