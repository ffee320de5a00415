"""What only a process of its own can show."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.scripted import write_scripted

MONOLANE = [sys.executable, "-m", "monolane"]


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", *MONOLANE[1:], "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "monolane.cli.bench" in imported
    assert not imported & {"torch", "transformers", "fastapi", "numpy"}
    assert all(name in result.stdout for name in ("generate", "chat", "serve", "bench", "check"))


def test_a_shell_completes_our_flags_and_not_those_that_only_pass():
    typed = {"COMP_WORDS": "monolane serve m --enable-lora --max", "COMP_CWORD": "4"}
    offered = subprocess.check_output(MONOLANE, env=os.environ | typed | {"_MONOLANE_COMPLETE": "complete_bash"})
    assert sorted(offered.split()) == [b"--max-model-len", b"--max-num-seqs"]


@pytest.fixture(scope="module")
def endless(tmp_path_factory, smollm2):
    folder = write_scripted(tmp_path_factory.mktemp("random"), smollm2)
    return [*MONOLANE, "generate", folder, "Hi", "--raw", "--ignore-eos", "--temperature", "1", "--backend", "torch"]


@pytest.mark.slow
@pytest.mark.parametrize("cause", [signal.SIGINT, signal.SIGPIPE])
def test_ctrl_c_and_a_closed_pipe_end_an_answer_at_once_and_quietly(endless, cause):
    with subprocess.Popen(
        endless,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    ) as process:
        try:
            assert process.stdout.read(20)
            if cause == signal.SIGINT:
                process.send_signal(cause)
            else:
                process.stdout.close()
            assert process.wait(timeout=3) == 128 + cause
            assert process.stderr.read().strip() == b""
        finally:
            process.kill()
