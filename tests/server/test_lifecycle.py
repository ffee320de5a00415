"""Disconnects, load, faults and signals. The model's tokens are scripted or random."""

import gc
import random
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from monolane.errors import DeviceLostError, MonolaneError
from monolane.llm.generation import Generation
from monolane.server import ServerOptions, feed, listen, serve
from monolane.server.feed import Feed
from tests.support.scripted import dictate, open_scripted
from tests.support.serving import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    ROUTES,
    Answer,
    Client,
    body_for,
    error_of,
    fresh_text,
    held_prefill,
    metric,
    text_of,
    wait_until,
)

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])

LONG = 8000
ENDLESS = " word" * LONG


def drop(client, connection):
    before = metric(client, "requests_total", outcome="cancelled")
    connection.close()
    wait_until(lambda: metric(client, "requests_total", outcome="cancelled") == before + 1)


def assert_still_serves(stage):
    stage.wait_until_idle()
    stage.say("Still here.")
    assert text_of(CHAT, stage.client.ask(CHAT, body_for(CHAT))) == "Still here."


@both_ways
def test_a_request_dropped_in_the_queue_is_never_prefilled(stage, stream):
    with held_prefill(stage.pipeline) as starts:
        first = stage.client.send(CHAT, body_for(CHAT, fresh_text(1)))
        wait_until(lambda: starts)
        second = stage.client.send(CHAT, body_for(CHAT, fresh_text(1), stream=stream))
        wait_until(lambda: stage.pipeline.engine.status().waiting == 1)
        drop(stage.client, second)
    assert text_of(CHAT, Answer.read(first)) == "Fine."
    assert starts == [0]
    assert_still_serves(stage)


@both_ways
def test_a_request_dropped_in_prefill_gets_no_further_chunk(stage, stream):
    with held_prefill(stage.pipeline) as starts:
        connection = stage.client.send(MESSAGES, body_for(MESSAGES, fresh_text(5000), stream=stream))
        wait_until(lambda: starts)
        drop(stage.client, connection)
    assert starts == [0]
    assert_still_serves(stage)


@both_ways
def test_a_request_dropped_in_decode_stops_generating(stage, stream, monkeypatch):
    stage.say(ENDLESS)
    updates, engine, submit = [], stage.pipeline.engine, stage.pipeline.engine.submit
    monkeypatch.setattr(engine, "submit", lambda request, tell: submit(request, lambda u: (updates.append(u), tell(u))))
    connection = stage.client.send(RESPONSES, body_for(RESPONSES, max_tokens=LONG, stream=stream))
    wait_until(lambda: len(updates) > 3)
    connection.close()
    wait_until(lambda: updates[-1].finish)
    assert updates[-1].finish == "cancelled"
    assert_still_serves(stage)


def test_a_short_request_is_answered_while_a_long_one_streams(stage):
    stage.say(ENDLESS, "A title")
    long = stage.client.send(CHAT, body_for(CHAT, max_tokens=LONG, stream=True))
    assert long.getresponse().readline().startswith(b"data: ")
    assert text_of(MESSAGES, stage.client.ask(MESSAGES, body_for(MESSAGES))) == "A title"
    assert stage.pipeline.engine.status().running == 1
    drop(stage.client, long)


def test_slow_tokenising_does_not_hold_up_other_requests(stage, monkeypatch):
    entered, gate, start = threading.Event(), threading.Event(), stage.pipeline.submit

    def slow_at_first(turn, wake):
        if not entered.is_set():
            entered.set()
            assert gate.wait(30)
        return start(turn, wake)

    monkeypatch.setattr(stage.pipeline, "submit", slow_at_first)
    slow = stage.client.send(CHAT, body_for(CHAT))
    assert entered.wait(30)
    assert text_of(CHAT, stage.client.ask(CHAT, body_for(CHAT))) == "Fine."
    gate.set()
    assert text_of(CHAT, Answer.read(slow)) == "Fine."


def test_the_first_and_the_last_token_go_out_at_once_and_those_between_are_merged(stage, monkeypatch):
    monkeypatch.setattr(feed, "MERGE_S", 600)  # far beyond the client's patience
    stage.say(" word" * 60)
    events = stage.client.ask(COMPLETIONS, body_for(COMPLETIONS, max_tokens=60, stream=True)).events
    first, rest = (event["choices"][0]["text"] for event in events)
    assert first + rest == " word" * 60


def test_a_silent_stream_is_pinged_and_the_sdks_take_it(stage, monkeypatch):
    monkeypatch.setattr(feed, "PING_S", 0.01)
    messages = [{"role": "user", "content": fresh_text(1)}]
    with held_prefill(stage.pipeline):
        raw = {route: stage.client.send(route, body_for(route, fresh_text(1), stream=True)) for route in ROUTES}
        chat = stage.client.openai().chat.completions.create(model="any", messages=messages, stream=True)
        claude = stage.client.anthropic().messages.stream(model="any", messages=messages, max_tokens=8).__enter__()
        time.sleep(0.1)
    pings = {MESSAGES: "event: ping\n", RESPONSES: "event: response.in_progress\n"}
    for route, connection in raw.items():
        assert Answer.read(connection).text.count(pings.get(route, ": ping\n")) > 1
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chat) == claude.get_final_text() == "Fine."


def test_a_failure_in_mid_stream_raises_in_the_sdks_and_the_server_goes_on(stage, monkeypatch):
    def fail(jobs):
        raise MonolaneError("the logits are NaN")

    messages = [{"role": "user", "content": "Hello"}]
    with monkeypatch.context() as patch:
        patch.setattr(stage.pipeline.engine.backend, "decode", fail)
        with pytest.raises(openai.APIError, match="NaN"):
            list(stage.client.openai().chat.completions.create(model="any", messages=messages, stream=True))
        with pytest.raises(anthropic.APIStatusError, match="NaN"):
            list(stage.client.anthropic().messages.create(model="any", messages=messages, max_tokens=8, stream=True))
        assert "NaN" in error_of(RESPONSES, stage.client.ask(RESPONSES, body_for(RESPONSES, stream=True)))
    assert_still_serves(stage)


def test_a_soak_with_dropped_requests_keeps_answers_right_and_leaks_nothing(stage):
    def answer_for(number):
        return f"Answer {number}:" + " word" * (number % 5)

    def script(prompt):
        number = int(re.search(r"Request (\d+)\.", prompt)[1])
        return answer_for(number) if number % 3 else [*range(1000, 1000 + LONG // 2)]

    def request(number):
        rng, route = random.Random(number), ROUTES[number % 4]
        text = f"Topic {rng.randrange(4)}. " + "shared " * rng.randrange(200) + f"Request {number}."
        stream = rng.random() < 0.5
        connection = stage.client.send(route, body_for(route, text, LONG, stream=stream))
        if number % 3:
            assert text_of(route, Answer.read(connection)) == answer_for(number)
            return
        if stream:
            connection.getresponse().read(rng.randrange(600))
        else:
            time.sleep(rng.random() * 0.1)
        connection.close()

    def live_requests():
        gc.collect()
        return sum(type(each) in (Generation, Feed) for each in gc.get_objects())

    def settled_blocks(numbers):
        others = live_requests()
        with ThreadPoolExecutor(16) as clients:
            list(clients.map(request, numbers))
        stage.wait_until_idle()
        wait_until(lambda: live_requests() <= others)
        return sys.getallocatedblocks()

    dictate(stage.pipeline, script)
    try:
        warm = settled_blocks(range(40))
        grown = settled_blocks(range(40, 240)) - warm
    finally:
        dictate(stage.pipeline, stage.script)
    status = stage.pipeline.engine.status()
    assert status.pages_cached + status.pages_free == stage.pipeline.info.capacity.page_count
    assert grown < 200 * 25  # the caches take in a few objects for each new prompt, and a request makes hundreds


def test_a_request_whose_grammar_is_refused_leaves_nothing_behind(stage, monkeypatch):
    generations, submit = [], stage.pipeline.submit

    def remembered(turn, wake):
        generation = submit(turn, wake)
        generations.append(weakref.ref(generation))
        return generation

    monkeypatch.setattr(stage.pipeline, "submit", remembered)
    assert stage.client.ask(CHAT, body_for(CHAT, structured_outputs={"regex": "("}, stream=True)).status == 400
    [generation] = generations

    def collected():
        gc.collect()
        return generation() is None

    wait_until(collected)


def test_a_lost_device_fails_every_request_in_flight_and_ends_the_server(scripted_folder):
    pipeline = open_scripted(scripted_folder, lambda prompt: ENDLESS)
    options = ServerOptions(port=0)
    listener = listen(options)
    client = Client(listener.getsockname()[1])

    def fault(*arguments):
        raise DeviceLostError("an illegal memory access")

    with ThreadPoolExecutor(1) as thread:
        serving = thread.submit(serve, pipeline, options, listener)
        cases = [(route, stream) for route in ROUTES for stream in (False, True)]
        open_requests = [(route, client.send(route, body_for(route, "Go", LONG, stream=s))) for route, s in cases]
        try:
            wait_until(lambda: pipeline.engine.status().running == len(cases))
        finally:
            pipeline.engine.backend.network.advance = fault
            client.send(CHAT, body_for(CHAT))
        for route, connection in open_requests:
            assert "illegal memory access" in error_of(route, Answer.read(connection))
        assert isinstance(serving.exception(30), DeviceLostError)
    pipeline.close()


def test_a_port_in_use_is_one_clear_error():
    with listen(ServerOptions(port=0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(MonolaneError, match=f"^cannot listen on 127.0.0.1, port {port}: address already in use$"):
            listen(ServerOptions(port=port))


def test_connections_send_small_chunks_without_delay():
    with (
        listen(ServerOptions(port=0)) as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as accepted,
    ):
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


@pytest.mark.slow
def test_sigterm_ends_the_command_promptly_with_requests_open(scripted_folder):
    command = [sys.executable, "-m", "monolane", "serve", scripted_folder, "--port", "0", "--backend", "torch"]
    with subprocess.Popen([*command, "--api-key", "k"], stderr=subprocess.PIPE, text=True) as process:
        try:
            port = next(int(line.rpartition(":")[2]) for line in process.stderr if "Serving" in line)
            client, key = Client(port), {"x-api-key": "k"}
            assert client.ask("/v1/models").status == 401
            requests = [
                client.send(CHAT, body_for(CHAT, "Go", LONG, stream=s, ignore_eos=True), key) for s in (False, True)
            ]
            unfinished = client.send(CHAT, b"{", {"content-length": "2", **key})
            wait_until(lambda: "monolane_requests_running 2.0" in client.ask("/metrics", headers=key).text)
            process.send_signal(signal.SIGTERM)
            for connection in [*requests, unfinished]:
                assert "shutting down" in error_of(CHAT, Answer.read(connection))
            assert process.wait(15) == 0
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()


def test_many_answers_to_one_prompt_leave_the_queue_to_others_and_end_with_their_client(stage):
    stage.say(ENDLESS)
    connection = stage.client.send(CHAT, body_for(CHAT, max_tokens=LONG, n=100))
    wait_until(lambda: stage.pipeline.engine.status().running == 8)
    stage.say("Fine.")
    assert text_of(CHAT, stage.client.ask(CHAT, body_for(CHAT))) == "Fine."
    assert len(stage.prompts) == 9
    drop(stage.client, connection)
    assert_still_serves(stage)
