"""Probes, draining, request ids, names, proxies, and the app inside another server."""

import asyncio
import gc
import json
import logging
import sys
from importlib.metadata import version

import jsonschema
import openai
import pytest

from monolane.errors import MonolaneError
from monolane.server import ServerOptions, create_app, service
from tests.support.serving import (
    CHAT,
    MESSAGES,
    ROUTES,
    Answer,
    body_for,
    error_of,
    fresh_text,
    held_prefill,
    metric,
    running,
    served,
    text_of,
    wait_until,
)

PROBES = ("/live", "/ready", "/health")
KEY = {"x-api-key": "sesame"}
ORIGIN = "https://app.example.com"


def statuses(client, paths=PROBES):
    return [client.ask(path).status for path in paths]


def test_while_the_model_loads_the_probes_answer_and_requests_wait(stage):
    with served(None, api_key="sesame", root_path="/llm") as serving:
        client = serving.client
        early, without_key = client.send(CHAT, body_for(CHAT), KEY), client.send(CHAT, body_for(CHAT))
        health = client.send("/health")
        assert statuses(client, ["/live", "/ready", "/llm/live", "/llm/ready"]) == [200, 503, 200, 503]
        ready = client.ask("/ready", headers={"x-request-id": "probe-1"})
        assert (error_of("/ready", ready), ready.headers["x-request-id"]) == ("the model is loading", "probe-1")
        serving.server.attach(stage.pipeline)
        assert statuses(client) == [200, 200, 200]
        assert text_of(CHAT, Answer.read(early)) == "Fine."
        assert (Answer.read(without_key).status, Answer.read(health).status) == (401, 200)


def test_requests_that_wait_for_a_load_that_never_ends_get_an_error():
    with served(None, shutdown_timeout_s=600) as serving:
        early = serving.client.send(MESSAGES, body_for(MESSAGES))
        wait_until(lambda: serving.server.server_state.tasks)
        serving.server.ask_to_stop()
        assert "shutting down" in error_of(MESSAGES, Answer.read(early))


def test_a_stuck_engine_shows_in_the_probes_until_it_goes_on(stage, monkeypatch, caplog):
    with held_prefill(stage.pipeline) as starts:
        request = stage.client.send(CHAT, body_for(CHAT, fresh_text(1)))
        wait_until(lambda: starts)
        assert statuses(stage.client) == [200, 200, 200]
        monkeypatch.setattr(service, "STUCK_S", 0)
        assert statuses(stage.client) == [503, 503, 503]
        assert "no progress" in error_of("/health", stage.client.ask("/health"))
        wait_until(lambda: "not healthy" in caplog.text)
    assert text_of(CHAT, Answer.read(request)) == "Fine."
    assert statuses(stage.client) == [200, 200, 200]


def test_a_drain_finishes_the_requests_in_flight_and_refuses_new_ones(stage):
    with served(stage.pipeline, shutdown_timeout_s=600) as serving:
        client = serving.client
        with held_prefill(stage.pipeline):
            requests = [client.send(CHAT, body_for(CHAT, fresh_text(1), stream=stream)) for stream in (False, True)]
            wait_until(lambda: serving.server.service.in_flight == 2)
            kept_alive = client.send("/ready")
            assert kept_alive.getresponse().read()
            serving.server.ask_to_stop()
            wait_until(lambda: client.ask("/ready").status == 503)
            assert statuses(client, [*PROBES, "/metrics"]) == [200, 503, 503, 200]
            assert "shutting down" in error_of(CHAT, client.ask(CHAT, body_for(CHAT)))
            assert kept_alive.sock.recv(1) == b""  # so that its client's next request finds another replica
            kept_alive.close()
        assert [text_of(CHAT, Answer.read(request)) for request in requests] == ["Fine.", "Fine."]
        wait_until(lambda: not serving.thread.is_alive())


@pytest.mark.parametrize(("timeout_s", "signals"), [(0.05, 1), (600, 2)], ids=["its time", "a second signal"])
def test_a_drain_ends_with(stage, timeout_s, signals):
    with served(stage.pipeline, shutdown_timeout_s=timeout_s) as serving, held_prefill(stage.pipeline) as starts:
        request = serving.client.send(CHAT, body_for(CHAT, fresh_text(1), stream=True))
        wait_until(lambda: starts)
        for _ in range(signals):
            serving.server.ask_to_stop()
        assert "shutting down" in error_of(CHAT, Answer.read(request))


@pytest.fixture(scope="module")
def proxied(_stage):
    options = {"api_key": "sesame", "root_path": "llm/", "allowed_origins": [ORIGIN + "/"], "open_metrics": True}
    with running(_stage.pipeline, served_model_names=["coder", "org/alias"], **options) as client:
        yield client


def test_every_reply_carries_the_clients_request_id(stage, proxied):
    mine = {"X-Request-Id": "trace-42"}
    replies = [proxied.ask(CHAT, body_for(CHAT, stream=stream), KEY | mine) for stream in (False, True)]
    replies += [proxied.ask(CHAT, b"{", KEY | mine), proxied.ask(CHAT, {}, mine), proxied.ask("/x", None, KEY | mine)]
    assert [reply.status for reply in replies] == [200, 200, 400, 401, 404]
    assert {reply.headers["x-request-id"] for reply in replies} == {"trace-42"}


def test_a_request_without_a_usable_id_gets_a_new_one_that_the_sdks_see(stage):
    unusable = ["", "two words", "\x1b[2J", "é", "x" * 201]
    ids = [stage.client.ask("/live", headers={"x-request-id": each}).headers["x-request-id"] for each in unusable]
    ids.append(stage.client.openai().chat.completions.create(**body_for(CHAT))._request_id)
    ids.append(stage.client.anthropic().messages.create(**body_for(MESSAGES))._request_id)
    assert len(set(ids)) == len(ids)
    assert all(each.isascii() and each.isalnum() and len(each) < 100 for each in ids)


def test_refused_keys_are_counted_and_logged_without_the_key(stage, proxied, caplog):
    before = [metric(proxied, "refused_keys_total", reason=reason) for reason in ("missing", "wrong")]
    proxied.ask("/v1/models")
    with pytest.raises(openai.AuthenticationError):
        proxied.openai("sk-of-another-service").models.list()
    after = [metric(proxied, "refused_keys_total", reason=reason) for reason in ("missing", "wrong")]
    assert after == [count + 1 for count in before]
    assert [record.message for record in caplog.records if record.levelno == logging.WARNING] == [
        "/v1/models refused: the key from 127.0.0.1 is missing",
        "/v1/models refused: the key from 127.0.0.1 is wrong",
    ]


def test_all_names_are_listed_and_replies_carry_the_first(stage, proxied):
    sdk = proxied.openai("sesame")
    assert [model.id for model in sdk.models.list()] == ["coder", "org/alias"]
    assert [sdk.models.retrieve(name).id for name in ("org/alias", "other")] == ["org/alias", "coder"]
    assert sdk.chat.completions.create(**body_for(CHAT, model="org/alias")).model == "coder"


def test_only_an_allowed_origin_may_call_from_a_browser(stage, proxied):
    def preflight(client, origin):
        asks = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key,content-type"}
        return client.ask(CHAT, None, {"origin": origin, **asks}, "OPTIONS")

    allowed = preflight(proxied, ORIGIN)
    assert (allowed.status, allowed.headers["access-control-allow-origin"]) == (200, ORIGIN)
    assert "x-api-key" in allowed.headers["access-control-allow-headers"]
    for headers in (KEY, {}):
        reply = proxied.ask(CHAT, body_for(CHAT, stream=True), {"origin": ORIGIN, **headers})
        assert reply.headers["access-control-allow-origin"] == ORIGIN
        assert "x-request-id" in reply.headers["access-control-expose-headers"]
    for refused in (preflight(proxied, "https://other.example.com"), preflight(stage.client, ORIGIN)):
        assert "access-control-allow-origin" not in refused.headers
    assert "access-control-allow-origin" in proxied.ask("/v1/models", headers=KEY | {"origin": ORIGIN}).headers
    assert "access-control-allow-origin" not in proxied.ask("/v1/models", headers=KEY).headers


@pytest.mark.parametrize("prefix", ["/llm", ""], ids=["left on", "taken off"])
def test_a_proxy_may_treat_the_root_path_either_way(stage, proxied, prefix):
    before = metric(proxied, "requests_total", route=MESSAGES)
    assert text_of(MESSAGES, proxied.ask(prefix + MESSAGES, body_for(MESSAGES), KEY)) == "Fine."
    assert "key" in error_of(MESSAGES, proxied.ask(prefix + MESSAGES, body_for(MESSAGES)))
    assert statuses(proxied, [prefix + path for path in (*PROBES, "/", "/app.js", "/metrics")]) == [200] * 6
    assert metric(proxied, "requests_total", route=MESSAGES) == before + 1


def test_the_root_path_leads_to_the_playground_and_is_no_way_around_the_key(proxied):
    assert proxied.ask("/llm").headers["location"] == "/llm/"
    for path in ("/llm/llm/v1/models", "/llm//v1/models", "/llmv1/models", "/llm/health/../v1/models", "/llm/version"):
        assert proxied.ask(path).status == 401


def test_the_version_is_the_packages(stage):
    assert stage.client.ask("/version").json == {"version": version("monolane")}


def test_the_openapi_description_has_every_route_and_fits_their_bodies(stage, proxied):
    reply = proxied.ask("/openapi.json", headers=KEY)
    document = reply.json
    app = create_app(stage.pipeline, ServerOptions())
    app.state.service.close()
    routes = {route.path_format: route.methods for route in app.routes if route.include_in_schema}
    assert document["paths"].keys() == routes.keys()
    assert document["servers"] == [{"url": "/llm"}]
    assert "://" not in reply.text
    for path, operations in document["paths"].items():
        [(method, operation)] = operations.items()
        assert method.upper() in routes[path]
        assert ("security" in operation) == (proxied.ask(path, method=method.upper()).status == 401)
    for route in ROUTES:
        schema = document["paths"][route]["post"]["requestBody"]["content"]["application/json"]["schema"]
        validator = jsonschema.Draft202012Validator(schema | {"components": document["components"]})
        validator.validate(body_for(route, stop="x", stream=True))
        assert not validator.is_valid(body_for(route, temperature="hot"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"allowed_origins": ["example.com"]}, "origin"),
        ({"allowed_origins": ["https://example.com/app"]}, "origin"),
        ({"root_path": "https://example.com/llm"}, "root path"),
        ({"root_path": "/a b"}, "root path"),
        ({"shutdown_timeout_s": -1}, "shutdown timeout"),
        ({"shutdown_timeout_s": float("nan")}, "shutdown timeout"),
        ({"log_format": "xml"}, "text or json"),
        ({"log_level": "loud"}, "log level"),
    ],
)
def test_a_bad_option_is_refused_before_the_start(options, cause):
    with pytest.raises(MonolaneError, match=cause):
        ServerOptions(**options)


def test_an_embedded_app_is_warm_and_tuned_until_it_is_closed(stage, monkeypatch):
    warmed, ours_s = [], sys.getswitchinterval()
    monkeypatch.setattr(stage.pipeline, "warm", lambda: warmed.append(True))
    sys.setswitchinterval(0.005)
    gc.unfreeze()
    try:
        app = create_app(stage.pipeline, ServerOptions())
        assert warmed
        assert sys.getswitchinterval() < 0.001
        assert gc.get_freeze_count()
        app.state.service.close()
        assert (sys.getswitchinterval(), gc.get_freeze_count()) == (pytest.approx(0.005), 0)
    finally:
        sys.setswitchinterval(ours_s)


def test_a_host_that_cancels_an_embedded_requests_task_cancels_its_work(stage):
    stage.say(" word" * 8000)
    app = create_app(stage.pipeline, ServerOptions())

    async def host():
        received, sent = asyncio.Queue(), asyncio.Queue()
        received.put_nowait(
            {"type": "http.request", "body": json.dumps(body_for(CHAT, "Go", 8000, stream=True)).encode()}
        )
        scope = {"type": "http", "method": "POST", "root_path": "/app", "path": "/app" + CHAT, "headers": []}
        request = asyncio.create_task(app(scope, received.get, sent.put))
        assert (await sent.get())["status"] == 200
        while not (await sent.get())["body"]:
            pass
        request.cancel()
        await asyncio.wait([request])

    try:
        asyncio.run(asyncio.wait_for(host(), 30))
        stage.wait_until_idle()
        exposition = app.state.service.metrics.exposition().decode()
        assert f'monolane_requests_total{{outcome="cancelled",route="{CHAT}"}} 1.0' in exposition
    finally:
        app.state.service.close()
