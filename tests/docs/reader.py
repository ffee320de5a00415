"""A reader who types a page's examples, in order, into one shell and one Python session.

bash runs the shell's examples, but hands each `monolane` command to this process, which has imported torch already.
`monolane serve` returns once it serves, and replaces the page's earlier server. Its port is one that the reader holds.
"""

import io
import os
import re
import shutil
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import constants
from typer.testing import CliRunner

from monolane import replicas, server
from monolane.cli import app
from monolane.llm.pipeline import Pipeline
from monolane.server.run import Server
from tests.docs.pages import ROOT
from tests.docs.stand_ins import HUB_NAME, answer_to
from tests.support.scripted import dictate

_LOCAL_ADDRESS = re.compile(r"(?:127\.0\.0\.1|localhost):\d+")
_SHELL_LIMIT_S = 300
_PRELUDE = """
monolane() {{
  printf '%s\\0' "$@" >{call}/words; env -0 >{call}/environment; cat >{call}/stdin
  echo >&{asks}; local status; read -r status <&{replies}
  cat {call}/stdout; return "$status"
}}
curl() {{ command curl --fail --silent --show-error --noproxy '*' "$@"; }}
pip() {{ echo "An example that installs something must be marked as not run" >&2; return 1; }}
make() {{ pip; }}
set -e -o pipefail -o allexport
"""


class Reader:
    def __init__(self, folder, stand_ins, listener):
        self._folder, self._stand_ins, self._listener = folder, stand_ins, listener
        self._address = f"127.0.0.1:{listener.getsockname()[1]}"
        self._names = {"__name__": "__main__"}
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self._environment = {**os.environ, "PATH": path, "HOME": str(folder), "HF_HUB_OFFLINE": "1"}
        self._pipelines, self._server = [], None
        self._scripted = True

    def run(self, example):
        """Returns what the example printed, and raises if any step of it fails."""
        code = _LOCAL_ADDRESS.sub(self._address, example.code)
        assert set(re.findall(r"https?://([\w.:-]+)", code)) <= {self._address}, "it names another host"
        self._provide(HUB_NAME.findall(code))
        if example.language == "yaml":
            if name := re.match(r"# (\S+\.yaml)\n", code):
                (self._folder / name[1]).write_text(code)
            return ""
        if self._address in code and "monolane serve" not in code and self._server is None:
            self._provide(["Qwen/Qwen3-8B"])
            self._run_shell("monolane serve Qwen/Qwen3-8B")
        return self._run_python(code, example.place) if example.language == "python" else self._run_shell(code)

    def _provide(self, models):
        """A folder that has a model's name is taken in place of the Hub's model."""
        for name in models:
            if not (link := self._folder / name).exists():
                link.parent.mkdir(exist_ok=True)
                link.symlink_to(self._stand_ins.folder_for(name))

    def _run_python(self, code, place):
        with redirect_stdout(io.StringIO()) as printed:
            exec(compile(code, f"<{place}>", "exec"), self._names)
        return printed.getvalue()

    def _run_shell(self, code):
        call = self._folder / ".call"
        call.mkdir(exist_ok=True)
        (asked, asks), (replies, reply) = os.pipe(), os.pipe()
        script = f"{_PRELUDE.format(call=call, asks=asks, replies=replies)}{code}\nwait\nenv -0 >{call}/environment"
        with (
            (call / "printed").open("wb") as printed,
            subprocess.Popen(
                ["timeout", str(_SHELL_LIMIT_S), "bash", "-c", script],
                stdin=subprocess.DEVNULL,
                stdout=printed,
                env=self._environment,
                pass_fds=(asks, replies),
            ) as shell,
            os.fdopen(asked) as commands,
            os.fdopen(reply, "w") as statuses,
        ):
            os.close(asks)
            os.close(replies)
            try:
                for _ in commands:
                    status = self._run_command(call)
                    assert status == 0, f"monolane ended with status {status}"  # the shell would miss one after `&`
                    print(status, file=statuses, flush=True)
            except BaseException:
                shell.terminate()
                raise
        assert shell.returncode == 0, f"the shell ended with status {shell.returncode}"
        self._environment = _read_environment(call)
        return (call / "printed").read_text()

    def _run_command(self, call):
        words = (call / "words").read_text().split("\0")[:-1]
        self._scripted = words[0] not in ("bench", "check")  # these choose their own tokens
        stdin, environment = (call / "stdin").read_bytes(), _read_environment(call)
        result = CliRunner().invoke(app, words, input=stdin, env=environment, catch_exceptions=False)
        self._scripted = True
        (call / "stdout").write_text(result.stdout)
        sys.stderr.write(result.stderr)
        return result.exit_code

    def opened(self, model, pipeline):
        self._pipelines.append(pipeline)
        if self._scripted and self._stand_ins.is_random(model):
            dictate(pipeline, answer_to)
        return pipeline

    def serve(self, open_pipeline, options):
        self._stop_serving()
        http = Server(open_pipeline(), replace(options, host="127.0.0.1"))
        thread = threading.Thread(target=http.run, args=([self._listener.dup()],), daemon=True)
        self._server = http, thread
        thread.start()

    def _stop_serving(self):
        if self._server:
            http, thread = self._server
            http.should_exit, self._server = True, None
            thread.join()

    def close(self):
        self._stop_serving()
        for pipeline in self._pipelines:
            pipeline.close()


def _read_environment(call):
    return dict(entry.split("=", 1) for entry in (call / "environment").read_text().split("\0")[:-1])


@contextmanager
def reading(folder, stand_ins):
    """A reader in `folder`, which gets copies of the checkout's scripts."""
    for name in ("benchmarks", "examples"):
        shutil.copytree(ROOT / name, folder / name)
    with ExitStack() as stack:
        reader = Reader(folder, stand_ins, stack.enter_context(server.listen(server.ServerOptions(port=0))))
        patch, load = stack.enter_context(pytest.MonkeyPatch.context()), Pipeline.open
        patch.chdir(folder)
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        patch.setattr(Pipeline, "open", lambda model, *more, **named: reader.opened(model, load(model, *more, **named)))
        patch.setattr(server, "load_and_serve", reader.serve)
        patch.setattr(replicas, "serve", lambda *_: pytest.fail("An example with replicas must be marked as not run"))
        stack.callback(reader.close)
        yield reader
