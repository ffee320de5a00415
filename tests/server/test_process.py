"""The server as a process: its start, signals and file descriptors."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.serving import CHAT, Answer, Client, body_for, error_of, metric, text_of, wait_until

pytestmark = pytest.mark.slow

PROGRAM = """
import os, resource, signal, subprocess, sys, threading, time
from monolane.server import ServerOptions, load_and_serve, signals

def open_pipeline():
    print("torch" in sys.modules, flush=True)
{load}

{before}
load_and_serve(open_pipeline, ServerOptions(port=0, log_level="debug", log_format="json", **{options!r}))
"""
SCRIPTED = """
    from tests.support.scripted import open_scripted
    pipeline = open_scripted({folder!r}, lambda prompt: " word" * (300 if "Long" in prompt else 1))
    {change}
    return pipeline
"""


class Process(subprocess.Popen):
    def wait_for_line(self, pattern):
        return next(match for line in self.stderr if (match := re.search(pattern, json.loads(line)["message"])))


@contextmanager
def started(load, before="", **options):
    """Yields once `open_pipeline` has begun, with `load` as its body."""
    command = [sys.executable, "-c", PROGRAM.format(load=load, before=before, options=options)]
    with Process(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            client = Client(int(process.wait_for_line(r"port (\d+)")[1]))
            assert process.stdout.readline() == "False\n"  # the port answers before torch is imported
            yield process, client
        finally:
            process.kill()


def test_sigterm_during_the_load_ends_its_compiler_and_gives_status_0():
    compiler = "import os, time; print(os.getpid(), flush=True); time.sleep(600)"
    with started(f"    subprocess.run([sys.executable, '-c', {compiler!r}])", shutdown_timeout_s=600) as (
        process,
        client,
    ):
        pid = int(process.stdout.readline())
        assert (client.ask("/live").status, client.ask("/ready").status) == (200, 503)
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 0
        assert "did not end" not in process.stderr.read()
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_sigterm_is_obeyed_while_the_load_is_deaf_to_it():
    """As native code is, which runs no Python handler until it returns."""
    # The line is printed by the same native call that then waits, or the signal could come between the two.
    deaf = """
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    os.system(f"echo; while kill -0 {os.getpid()} 2>&-; do sleep 0.1; done")
"""
    with started(deaf, "signals.EXIT_S = 0.2") as (process, _):
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 0
        assert "did not end" in process.stderr.read()


def test_sigterm_is_obeyed_while_a_worker_is_wedged(scripted_folder):
    wedge = "pipeline.submit = lambda *_: (print(flush=True), threading.Event().wait())"
    with started(SCRIPTED.format(folder=str(scripted_folder), change=wedge), "signals.EXIT_S = 3") as (process, client):
        request = client.send(CHAT, body_for(CHAT))
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert "shutting down" in error_of(CHAT, Answer.read(request))
        assert process.wait(30) == 0


def test_a_process_survives_idle_sockets_past_its_descriptors_and_then_drains(scripted_folder):
    few_files = "resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))"
    load = SCRIPTED.format(folder=str(scripted_folder), change="")
    with started(load, few_files, shutdown_timeout_s=600) as (process, client), ExitStack() as stack:
        cache_tokens = int(process.wait_for_line(r"a cache of (\d+) tokens")[1])
        assert cache_tokens == metric(client, "kv_cache_tokens")
        for _ in range(140):
            stack.enter_context(socket.create_connection(("127.0.0.1", client.port)))
        assert text_of(CHAT, client.ask(CHAT, body_for(CHAT))) == " word"

        data = json.dumps(body_for(CHAT, "Long", 300, stream=True)).encode()
        request = client.send(CHAT, data[:5], {"content-length": str(len(data))})
        assert client.ask("/ready").status == 200  # which the server read after the other
        process.send_signal(signal.SIGTERM)
        wait_until(lambda: client.ask("/ready").status == 503)
        request.send(data[5:])
        assert text_of(CHAT, Answer.read(request)) == " word" * 300
        assert process.wait(30) == 0
        complaints = [entry for entry in map(json.loads, process.stderr) if entry["level"] in ("WARNING", "ERROR")]
    assert [entry["message"].partition(":")[0] for entry in complaints] == ["No room for more connections"]
