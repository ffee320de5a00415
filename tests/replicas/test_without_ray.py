"""Ray is an extra: all else works without it, and replicas say what they lack."""

import subprocess
import sys

import pytest

from monolane import MonolaneError
from monolane.replicas import ReplicaOptions, serve
from monolane.server import ServerOptions, listen
from tests.support.scripted import write_scripted

# It takes a request through the command line's server, and then lists what was imported.
PROGRAM = """
import os, signal, sys, threading, urllib.request
import monolane.ray_serve, monolane.replicas
from monolane import LLM
from monolane.cli import main

def ask():
    while True:
        try:
            print(urllib.request.urlopen(f"http://127.0.0.1:{sys.argv[-1]}/v1/completions", b'{"prompt": "a"}').status)
            return os.kill(os.getpid(), signal.SIGTERM)
        except OSError:
            threading.Event().wait(0.1)

threading.Thread(target=ask, daemon=True).start()
try:
    main()
finally:
    print([name for name in sys.modules if name.partition(".")[0] == "ray"])
"""


@pytest.mark.slow
def test_one_server_never_imports_ray(tmp_path, smollm2):
    with listen(ServerOptions(port=0)) as spare:
        port = spare.getsockname()[1]
    command = [sys.executable, "-c", PROGRAM, "serve", write_scripted(tmp_path, smollm2), "--port", str(port)]
    assert subprocess.run(command, capture_output=True, text=True, timeout=300).stdout.splitlines() == ["200", "[]"]


def test_without_ray_replicas_name_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(MonolaneError, match=r"monolane\[ray\]"):
        serve(print, ServerOptions(port=0), ReplicaOptions(count=2))


def test_a_port_in_use_is_found_before_a_cluster_starts(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with listen(ServerOptions(port=0)) as taken, pytest.raises(MonolaneError, match="already in use"):
        serve(print, ServerOptions(port=taken.getsockname()[1]), ReplicaOptions(count=2))


@pytest.mark.parametrize(("values", "words"), [({"count": 0}, "at least 1"), ({"ray_address": " "}, "empty")])
def test_bad_options_are_refused(values, words):
    with pytest.raises(MonolaneError, match=words):
        ReplicaOptions(**values)
