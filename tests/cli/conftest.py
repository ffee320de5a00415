import shlex
from types import SimpleNamespace

import pytest
import typer.main
from typer.testing import CliRunner

from monolane import replicas, server
from monolane.cli import app
from monolane.llm.pipeline import Pipeline


@pytest.fixture(scope="session")
def command():
    return typer.main.get_command(app)


@pytest.fixture
def asked(command, monkeypatch):
    """What a line of `serve` asks of the pipeline, the server and the replicas. Nothing is loaded or bound."""

    def asked(line):
        seen = SimpleNamespace(replicas=None)

        def serve(open_pipeline, options, replica_options=None):
            seen.server, seen.replicas, seen.open_pipeline = options, replica_options, open_pipeline
            open_pipeline()

        def record(model, backend, *, progress, **options):
            vars(seen).update(options, model=model, backend=backend)

        monkeypatch.setattr(server, "load_and_serve", serve)
        monkeypatch.setattr(replicas, "serve", serve)
        monkeypatch.setattr(Pipeline, "open", record)
        monkeypatch.setattr("typer.testing._get_command", lambda app: command)  # building it takes 50 ms each time
        result = CliRunner().invoke(app, ["serve", *shlex.split(line)], catch_exceptions=False)
        seen.status, seen.stdout, seen.stderr = result.exit_code, result.stdout, result.stderr
        return seen

    monkeypatch.delenv("MONOLANE_API_KEY", raising=False)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    return asked
