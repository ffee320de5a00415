"""What the log says of a request, in both formats."""

import io
import json
import re
from contextlib import contextmanager, redirect_stderr
from datetime import UTC, datetime

import pytest

from monolane.server import ServerOptions
from monolane.server.logs import logs_to_stderr
from tests.support.serving import CHAT, body_for, running, wait_until

MINE = {"x-request-id": "trace-42"}
FORGERY = "\n2030-01-01T00:00:00.000Z ERROR forged\r\x1b[2J\u2028\u202e%s"


@contextmanager
def logged(**options):
    """Yields a function that waits for a line with some words, and returns all the lines."""

    def lines(words):
        wait_until(lambda: words in output.getvalue())
        return output.getvalue().splitlines()

    with redirect_stderr(io.StringIO()) as output, logs_to_stderr(ServerOptions(**options)):
        yield lines


def test_a_line_of_text_has_the_time_the_level_and_the_request_id(stage):
    with logged() as lines:
        stage.client.ask("/health")
        usage = stage.client.ask(CHAT, body_for(CHAT), MINE).json["usage"]
        [line] = [line for line in lines("trace-42") if "/health" in line or "trace-42" in line]
    time, message = line.split(" ", 1)
    assert abs(datetime.now(UTC) - datetime.fromisoformat(time)).total_seconds() < 600
    assert message.startswith(f"INFO [trace-42] {CHAT} answered: {usage['prompt_tokens']} tokens in")


def test_a_line_of_json_has_the_figures_as_keys(stage):
    with logged(log_format="json") as lines:
        stats = stage.client.ask(CHAT, body_for(CHAT), MINE).json["monolane"]
        [entry] = [entry for entry in map(json.loads, lines("trace-42")) if entry["request_id"] == "trace-42"]
    assert entry.items() >= {"level": "INFO", "route": CHAT, "outcome": "answered", **stats}.items()
    assert entry["duration_ms"] >= int(stats["ttft_ms"])


def test_the_level_leaves_out_what_is_below_it(stage, monkeypatch):
    with logged(log_level="warning") as lines:
        stage.client.ask(CHAT, b"{")
        monkeypatch.setattr(stage.pipeline, "submit", None)
        stage.client.ask(CHAT, body_for(CHAT))
        assert not [line for line in lines("failed") if "refused" in line]


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_what_a_client_sent_cannot_forge_a_line_or_steer_a_terminal(stage, monkeypatch, log_format):
    def fault(turn, wake):
        raise ValueError(turn.input.messages[0]["content"])

    monkeypatch.setattr(stage.pipeline, "submit", fault)
    key = {"x-api-key": "k"}
    with running(stage.pipeline, api_key="k") as client, logged(log_format=log_format) as lines:
        client.ask("/a%0A2030-01-01%1B[2J")
        client.ask(CHAT, body_for(CHAT, logit_bias={FORGERY: 1}), key)
        client.ask(CHAT, body_for(CHAT, FORGERY), key | MINE)
        found = lines("failed with ValueError")
    assert all(line.isprintable() for line in found)
    if log_format == "json":
        [entry] = [entry for entry in map(json.loads, found) if "traceback" in entry]
        assert entry["request_id"] == "trace-42"
        assert entry["traceback"].endswith(FORGERY)
    else:
        levels = [re.match(r"\S+Z (\w+) \[", line)[1] for line in found if not line.startswith("    ")]
        assert levels == ["WARNING", "INFO", "ERROR", "ERROR"]
