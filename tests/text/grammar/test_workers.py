"""A grammar that crashes llguidance, or takes too long or too much, costs its own request and nothing else."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from monolane.errors import MonolaneError, RequestError
from monolane.text.grammar import compiler
from monolane.text.grammar.compiler import Grammars
from tests.text.grammar.rig import ENDLESS, accepts, compiled, grammars, held_to

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

PLAIN = held_to(json={"type": "null"})


def children(pid):
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_text().rpartition(")")[2].split()[1]) == pid:
                found.append(int(stat.parent.name))
    return found


def alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def wait_until(condition):
    deadline_s = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline_s
        time.sleep(0.01)
    return result


@pytest.fixture
def server_pid(qwen):
    grammars(qwen).check(PLAIN)
    pid = grammars(qwen)._server.process.pid
    wait_until(lambda: not children(pid))
    return pid


def test_a_chain_of_references_that_overflows_the_stack_is_refused(qwen, server_pid):
    chain = {str(i): {"properties": {"x": {"$ref": f"#/$defs/{i + 1}"}}} for i in range(4000)}
    with pytest.raises(RequestError, match="too complex"):
        grammars(qwen).check(held_to(json={"$ref": "#/$defs/0", "$defs": {**chain, "4000": {}}}))
    assert accepts(qwen, "null", PLAIN)
    assert alive(server_pid)


def test_compiling_is_refused_past_its_time(qwen, monkeypatch):
    monkeypatch.setattr(compiler, "_QUICK_S", 0.01)
    monkeypatch.setattr(compiler, "MAX_STEP_S", 0.1)
    with pytest.raises(RequestError, match=r"more than 0\.1 s"):
        grammars(qwen).check(held_to(json=ENDLESS))


def test_compiling_is_refused_past_its_memory(qwen, monkeypatch):
    monkeypatch.setattr(compiler, "MAX_MEMORY_BYTES", 2 << 20)
    with pytest.raises(RequestError, match="more than 2 MiB"):
        grammars(qwen).check(held_to(json=ENDLESS))


def test_slow_grammars_hold_up_no_ordinary_one_and_stop_when_they_are_dropped(qwen, server_pid, monkeypatch):
    monkeypatch.setattr(compiler, "_QUICK_S", 0.01)
    monkeypatch.setattr(compiler, "MAX_STEP_S", 600)
    slow = [grammars(qwen).constraint(held_to(json=ENDLESS)) for _ in range(9)]
    try:
        assert accepts(qwen, "null", PLAIN)
        assert not any(constraint.compiled.done() for constraint in slow)
    finally:
        for constraint in slow:
            constraint.close()
    assert all("cancelled" in str(constraint.compiled.exception(60)) for constraint in slow)
    wait_until(lambda: not children(server_pid))


def test_a_worker_that_dies_in_mid_answer_fails_that_answer_alone(qwen, server_pid):
    [token_id] = qwen.encode("a")
    with compiled(qwen, held_to(regex="a+")) as doomed:
        [worker] = children(server_pid)
        with compiled(qwen, held_to(regex="a+")) as sound:
            os.kill(worker, signal.SIGKILL)
            wait_until(lambda: not alive(worker))
            for constraint in (doomed, sound):
                constraint.accept(token_id)
            assert sound.mask().any()
            with pytest.raises(RequestError, match="crashed"):
                doomed.mask()


@pytest.mark.slow
def test_the_process_that_forks_the_workers_is_replaced_and_ends_on_close(tagless):
    own = Grammars(tagless, len(tagless), tagless.eos_ids)
    own.check(PLAIN)
    (first := own._server.process).kill()
    first.wait()
    own.check(PLAIN)
    own.close()
    assert own._server.process is not first
    assert not alive(own._server.process.pid)
    with pytest.raises(MonolaneError, match="closed"):
        own.check(PLAIN)


def test_workers_load_neither_torch_nor_numpy(qwen, server_pid):
    with compiled(qwen, PLAIN):
        libraries = Path(f"/proc/{children(server_pid)[0]}/maps").read_text()
    assert ["llguidance" in libraries, "/torch/" in libraries, "/numpy/" in libraries] == [True, False, False]


def test_an_answer_gives_its_descriptor_back_without_the_collector(qwen, server_pid):
    gc.disable()
    try:
        before = len(list(Path("/proc/self/fd").iterdir()))
        for _ in range(3):
            grammars(qwen).check(PLAIN)
        assert len(list(Path("/proc/self/fd").iterdir())) <= before
    finally:
        gc.enable()


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_its_workers_end_when_it_is_killed(smollm2, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"""
import pathlib, sys
from monolane.text.grammar import compiler
from monolane.text.tokenizer import Tokenizer
from tests.text.grammar.rig import ENDLESS, grammars, held_to
compiler._QUICK_S = 600
own = grammars(Tokenizer.open(pathlib.Path({str(smollm2)!r})))
kept = own.constraint(held_to(regex="a"))
kept.compiled.result()
own.constraint(held_to(json=ENDLESS))
print(own._server.process.pid, flush=True)
sys.stdin.read()
""")
    path = os.pathsep.join([str(Path(__file__).parents[3]), *sys.path])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script], env=os.environ | {"PYTHONPATH": path}, **pipes) as program:
        server = int(program.stdout.readline())
        wait_until(lambda: len(children(server)) == 2)
        family = [server, *children(server)]
        program.kill()
        wait_until(lambda: not any(map(alive, family)))
        assert program.stdout.read() == b""
