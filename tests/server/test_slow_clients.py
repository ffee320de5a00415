"""Clients that send nothing, read nothing, or ask for work that takes long. None may hold up the others."""

import http.client
import json
import logging
import socket
import sys
import threading
import time
import tracemalloc
from concurrent.futures import Future
from contextlib import ExitStack, closing

import pytest

from monolane.server import answering, connections, feed, service, spool, wire
from monolane.server.dialects import completions
from monolane.text.grammar import compiler
from tests.support.scripted import open_scripted
from tests.support.serving import (
    CHAT,
    COMPLETIONS,
    Answer,
    body_for,
    error_of,
    metric,
    running,
    served,
    text_of,
    wait_until,
)
from tests.text.grammar.rig import ENDLESS
from tests.text.grammar.test_workers import children

SCORES = {"echo": True, "logprobs": 20}


def connect(client):
    return socket.create_connection(("127.0.0.1", client.port), timeout=30)


def is_closed(connection):
    """Waits for the server to close it."""
    try:
        while connection.recv(1 << 16):
            pass
    except ConnectionResetError:
        pass
    except TimeoutError:
        return False
    return True


@pytest.mark.parametrize("sent", [b"", b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\n"], ids=["nothing", "half"])
def test_a_connection_without_a_request_is_closed(stage, monkeypatch, sent):
    monkeypatch.setattr(connections, "FIRST_REQUEST_S", 0.05)
    with connect(stage.client) as idle:
        idle.sendall(sent)
        assert is_closed(idle)


def test_a_byte_after_a_reply_does_not_keep_a_connection_for_ever(stage, monkeypatch):
    connection = stage.client.send("/health")
    connection.getresponse().read()
    connection.sock.sendall(b"G")
    monkeypatch.setattr(connections, "KEEP_ALIVE_S", 0.05)
    assert is_closed(connection.sock)
    connection.close()


def test_idle_connections_give_way_to_new_ones_and_a_busy_one_stays(stage, monkeypatch, caplog):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 8)
    data = json.dumps(body_for(CHAT)).encode()
    with served(stage.pipeline) as serving, ExitStack() as stack:
        busy = serving.client.send(CHAT, data[:5], {"content-length": str(len(data))})
        wait_until(lambda: serving.server.service.in_flight)
        idle = [stack.enter_context(connect(serving.client)) for _ in range(12)]
        assert serving.client.ask("/health").status == 200
        assert is_closed(idle[0])
        busy.send(data[5:])
        assert text_of(CHAT, Answer.read(busy)) == "Fine."
    [warning] = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert "limit of 8" in warning.message


def stall(serving, route, body):
    """Sends a request whose reply soon fills the small buffers on both sides."""
    serving.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    connection = http.client.HTTPConnection("127.0.0.1", serving.client.port)
    connection.sock = socket.socket()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.sock.settimeout(30)
    connection.sock.connect(("127.0.0.1", serving.client.port))
    connection.request("POST", route, json.dumps(body))
    return connection


def endless_stream(stage, serving):
    stage.say(" word" * 8000)
    return stall(serving, CHAT, body_for(CHAT, max_tokens=8000, stream=True, logprobs=True, top_logprobs=20))


def test_a_stream_that_is_not_read_is_cancelled_and_says_why_if_its_client_resumes(stage, monkeypatch):
    monkeypatch.setattr(wire, "MAX_UNREAD_S", 0.3)
    with served(stage.pipeline) as serving:
        stalled = endless_stream(stage, serving)
        wait_until(lambda: serving.server.service.in_flight)
        wait_until(lambda: not serving.server.service.in_flight)
        assert "read nothing" in error_of(CHAT, Answer.read(stalled))
        stage.wait_until_idle()
        assert metric(serving.client, "requests_total", outcome="cancelled") == 1
        assert metric(serving.client, "generated_tokens_total") < 4000


def test_a_connection_whose_reply_is_never_read_is_closed(stage, monkeypatch):
    monkeypatch.setattr(connections, "UNSENT_S", 0.05)
    with served(stage.pipeline) as serving:
        stalled = stall(serving, COMPLETIONS, body_for(COMPLETIONS, [100] * 100, 0, **SCORES))
        wait_until(lambda: metric(serving.client, "requests_total"))
        wait_until(lambda: not serving.server.server_state.connections)
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            Answer.read(stalled)


def test_a_stalled_reader_does_not_keep_the_server_from_stopping(stage, monkeypatch, caplog):
    monkeypatch.setattr("monolane.server.run._GRACE_S", 0.1)
    with served(stage.pipeline) as serving:
        stalled = endless_stream(stage, serving)
        wait_until(lambda: any(each.flow.write_paused for each in list(serving.server.server_state.connections)))
    stalled.close()
    assert [record.message for record in caplog.records if record.name.startswith("uvicorn")] == []


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("fields", [SCORES, {"return_token_ids": True}], ids=["scores", "ids"])
def test_the_server_answers_while_a_prompts_scores_or_ids_are_written_out(stage, monkeypatch, stream, fields):
    entered, gate, feed_reply = threading.Event(), threading.Event(), completions._Reply.feed

    def slow(*arguments):
        entered.set()
        assert gate.wait(30)
        return feed_reply(*arguments)

    monkeypatch.setattr(completions._Reply, "feed", slow)
    monkeypatch.setattr(answering, "_LIGHT_TOKENS", 16)
    scoring = stage.client.send(COMPLETIONS, body_for(COMPLETIONS, [100] * 40, 1, stream=stream, **fields))
    assert entered.wait(30)
    assert text_of(CHAT, stage.client.ask(CHAT, body_for(CHAT))) == "Fine."
    gate.set()
    assert Answer.read(scoring).status == 200


def test_a_reply_that_is_spooled_and_sent_in_blocks_is_the_same(stage, monkeypatch):
    body = body_for(COMPLETIONS, [list(range(100, 140)), list(range(200, 230))], 0, **SCORES)
    plain = stage.client.ask(COMPLETIONS, body)
    monkeypatch.setattr(spool, "_MEMORY_BYTES", 100)
    monkeypatch.setattr(spool, "_BATCH_ITEMS", 7)
    monkeypatch.setattr(wire, "_BLOCK_BYTES", 1000)
    in_blocks = stage.client.ask(COMPLETIONS, body)
    assert (plain.headers["transfer-encoding"], in_blocks.headers["transfer-encoding"]) == (None, "chunked")
    assert in_blocks.json["choices"] == plain.json["choices"]
    events = stage.client.ask(COMPLETIONS, body | {"stream": True}).events
    assert events[0]["choices"][0]["logprobs"] == plain.json["choices"][0]["logprobs"]


@pytest.mark.slow
def test_the_scores_of_many_prompts_take_less_memory_than_their_text(stage, monkeypatch):
    monkeypatch.setattr(spool, "_MEMORY_BYTES", 1 << 16)
    body = body_for(COMPLETIONS, [list(range(100, 300))] * 80, 0, **SCORES)
    stage.client.ask(COMPLETIONS, body | {"prompt": [100, 101]})
    tracemalloc.start()
    try:
        response = stage.client.send(COMPLETIONS, body).getresponse()
        size = sum(map(len, iter(lambda: response.read(1 << 16), b"")))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert response.status == 200
    assert peak < size / 2


@pytest.fixture
def held_submit(stage, monkeypatch):
    """Keeps each request whose prompt begins with "Hold" on its worker's thread until the gate opens."""
    gate, held, generations, submit = threading.Event(), [], [], stage.pipeline.submit

    def hold(turn, wake):
        if not turn.input.prompt.startswith("Hold"):
            return submit(turn, wake)
        held.append(turn)
        assert gate.wait(30)
        generations.append(submit(turn, wake))
        return generations[-1]

    monkeypatch.setattr(stage.pipeline, "submit", hold)
    yield gate, held, generations
    gate.set()


def large_body():
    return body_for(COMPLETIONS, "Hold", 8000, user=" " * (3 << 20))


def test_large_bodies_wait_for_each_other_and_those_dropped_meanwhile_cost_nothing(stage, held_submit):
    gate, held, generations = held_submit
    stage.say("Fine.", " word" * 8000)
    with served(stage.pipeline) as serving:
        large = [serving.client.send(COMPLETIONS, large_body()) for _ in range(4)]
        wait_until(lambda: len(held) == 2 and serving.server.service.in_flight == 4)
        assert text_of(COMPLETIONS, serving.client.ask(COMPLETIONS, body_for(COMPLETIONS))) == "Fine."
        for connection in large:
            connection.close()
        wait_until(lambda: not serving.server.service.in_flight)
        gate.set()
        wait_until(lambda: len(generations) == 2)
        stage.wait_until_idle()
    assert len(held) == 2
    assert [generation.poll() for generation in generations] == [[], []]  # as after `cancel`


def test_wedged_workers_show_in_the_probes_and_do_not_keep_requests_from_their_error(stage, held_submit, monkeypatch):
    _, held, _ = held_submit
    with running(stage.pipeline) as client:
        large = [client.send(COMPLETIONS, large_body()) for _ in range(2)]
        wait_until(lambda: len(held) == 2)
        assert client.ask("/health").status == 200
        monkeypatch.setattr(service, "STUCK_S", 0)
        for probe in ("/health", "/live", "/ready"):
            assert "threads of the pool large-requests have been stuck" in error_of(probe, client.ask(probe))
    for connection in large:
        assert "shutting down" in error_of(COMPLETIONS, Answer.read(connection))


@pytest.mark.parametrize("ending", ["dropped", "stopped"])
def test_a_request_whose_grammar_still_compiles_is_cancelled(stage, monkeypatch, ending):
    compiling, cancelled, submit = [], threading.Event(), stage.pipeline.submit

    def never_compiled(turn, wake):
        generation = submit(turn, wake)
        cancel = generation.cancel
        generation.compiled, generation.cancel = Future(), lambda: (cancel(), cancelled.set())
        compiling.append(generation)
        return generation

    with served(stage.pipeline) as serving:
        with monkeypatch.context() as patch:
            patch.setattr(stage.pipeline, "submit", never_compiled)
            requests = [serving.client.send(CHAT, body_for(CHAT, stream=True)) for _ in range(10)]
            wait_until(lambda: len(compiling) == 10)  # more than there are threads
        assert text_of(CHAT, serving.client.ask(CHAT, body_for(CHAT))) == "Fine."
        assert not cancelled.is_set()
        if ending == "dropped":
            requests[0].close()
        else:
            serving.server.ask_to_stop()
            assert Answer.read(requests[0]).status == 503
        assert cancelled.wait(30)
    for connection in requests:
        connection.close()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_processes_that_compile_for_dropped_requests_end(scripted_folder, monkeypatch):
    monkeypatch.setattr(compiler, "MAX_STEP_S", 600)  # so that only the clients' leaving can end them
    monkeypatch.setattr(compiler, "_QUICK_S", 600)
    with closing(open_scripted(scripted_folder, lambda prompt: "Fine.")) as pipeline, running(pipeline) as client:
        too_many = {"patternProperties": {f"^x{i}_.*$": {} for i in range(1500)}}
        assert client.ask(CHAT, body_for(CHAT, structured_outputs={"json": too_many})).status == 400
        fork_server = pipeline._grammars._server.process.pid
        wait_until(lambda: not children(fork_server))
        requests = [client.send(CHAT, body_for(CHAT, structured_outputs={"json": ENDLESS})) for _ in range(8)]
        wait_until(lambda: len(children(fork_server)) == 8)
        assert text_of(CHAT, client.ask(CHAT, body_for(CHAT))) == "Fine."
        for connection in requests:
            connection.close()
        wait_until(lambda: not children(fork_server))
        assert metric(client, "requests_total", outcome="cancelled") == 8


def test_a_stream_whose_text_is_held_back_is_pinged(stage, monkeypatch):
    feed_reply = completions._Reply.feed

    def silent(*arguments):
        feed_reply(*arguments)
        time.sleep(0.02)  # so that every poll finds tokens
        return ""

    monkeypatch.setattr(completions._Reply, "feed", silent)
    monkeypatch.setattr(feed, "PING_S", 0.01)
    stage.say(" word" * 40)
    assert ": ping\n" in stage.client.ask(COMPLETIONS, body_for(COMPLETIONS, max_tokens=40, stream=True)).text
