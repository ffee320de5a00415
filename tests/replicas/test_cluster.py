"""`monolane serve --data-parallel-size 2` on a real local Ray, with a tiny model of random weights on the CPU.

The tests share one cluster and run in order: the last ones kill a replica and stop the server.
"""

import ipaddress
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from monolane.server.options import MAX_BODY_BYTES
from tests.support.scripted import write_scripted
from tests.support.serving import CHAT, MESSAGES, RESPONSES, Answer, Client, body_for, error_of, text_of, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(find_spec("ray") is None, reason="needs Ray")]

APIS = (CHAT, RESPONSES, MESSAGES)
KEY = {"x-api-key": "right"}
ENDLESS = {"max_tokens": 60_000, "ignore_eos": True}
SYSTEM = "You are a coding agent. " * 50
PATIENCE_S = 300


@dataclass(frozen=True)
class Server:
    process: psutil.Popen
    client: Client
    log: Path

    def wait_for_log(self, words):
        wait_until(lambda: words in self.log.read_text() or self.process.poll() is not None, PATIENCE_S)
        assert words in self.log.read_text()

    def by_replica(self, name):
        totals = Counter()
        for family in text_string_to_metric_families(self.client.ask("/metrics", headers=KEY).text):
            for sample in family.samples:
                if sample.name == f"monolane_{name}":
                    totals[sample.labels["replica"]] += sample.value
        return totals

    def wait_until_running(self, *counts):
        wait_until(lambda: sorted(self.by_replica("requests_running").values()) == sorted(counts), PATIENCE_S)

    @property
    def ray_address(self):
        return re.search(r"--gcs-address=(\S+)", " ".join(self.descendants("raylet")[0].cmdline()))[1]

    def descendants(self, words=""):
        found = []
        for child in self.process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if words in " ".join(child.cmdline()):
                    found.append(child)
        return found


@pytest.fixture(scope="module")
def model(tmp_path_factory, smollm2):
    return write_scripted(tmp_path_factory.mktemp("scripted"), smollm2, max_positions=65_536)


@pytest.fixture(scope="module")
def launch():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own paths are too long for Ray's sockets
        environment = {**os.environ, "RAY_TMPDIR": folder, "RAY_AUTH_TOKEN": secrets.token_hex(16)}

        @contextmanager
        def launched(*arguments, port=None):
            with socket.create_server(("127.0.0.1", 0)) as spare:
                port = port or spare.getsockname()[1]
            log = Path(folder, f"{secrets.token_hex(4)}.log")
            command = [sys.executable, "-m", "monolane", "serve", *map(str, arguments), "--port", str(port)]
            with log.open("w") as output:
                process = psutil.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT)
            server = Server(process, Client(port), log)
            try:
                yield server
            finally:
                if process.poll() is None:
                    for left in [process, *server.descendants()]:
                        with suppress(psutil.NoSuchProcess):
                            left.kill()
                print(log.read_text())

        yield launched


@pytest.fixture(scope="module")
def server(launch, model):
    flags = "--data-parallel-size 2 --backend torch --api-key right --root-path /llm --shutdown-timeout 5"
    with launch(model, *flags.split()) as server:
        server.wait_for_log("Serving with 2 replicas")
        yield server


def test_the_cluster_keeps_to_loopback_and_has_no_dashboard(server):
    sockets = [found for process in [server.process, *server.descendants()] for found in process.net_connections()]
    hosts = {
        address.ip.removeprefix("::ffff:") for found in sockets for address in (found.laddr, found.raddr) if address
    }
    assert len(sockets) > 10
    assert [host for host in hosts if not ipaddress.ip_address(host).is_loopback] == []
    assert server.descendants("dashboard.py") == []  # the process that would ask the clouds' metadata addresses
    assert server.descendants("raylet")[0].environ()["RAY_USAGE_STATS_ENABLED"] == "0"


def converse(client, route, number):
    """For each turn after the first, whether the cache had the conversation's own text, and not just SYSTEM."""
    messages, hits, last_prompt_tokens = [], [], None
    for turn in range(4):
        messages.append({"role": "user", "content": f"Conversation {number}, turn {turn}. " * 40})
        body = {
            CHAT: {"messages": [{"role": "system", "content": SYSTEM}, *messages], "max_tokens": 4},
            RESPONSES: {"instructions": SYSTEM, "input": messages, "max_output_tokens": 4},
            MESSAGES: {"system": SYSTEM, "messages": messages, "max_tokens": 4},
        }[route]
        stats = client.ask(route, {"model": "any", **body}, KEY).json["monolane"]
        if last_prompt_tokens:
            hits.append(stats["cached_tokens"] > last_prompt_tokens - 150)  # a message has over 300 tokens
        last_prompt_tokens = stats["prompt_tokens"]
        messages.append({"role": "assistant", "content": "Done."})
    return hits


@pytest.mark.parametrize(("route", "at_once"), [(CHAT, 3), (CHAT, 16), (RESPONSES, 16), (MESSAGES, 16)])
def test_sixteen_conversations_spread_over_both_replicas_and_return_to_their_caches(server, route, at_once):
    before = server.by_replica("prompt_tokens_total")
    with ThreadPoolExecutor(at_once) as pool:
        conversations = pool.map(
            lambda number: converse(server.client, route, f"{route} {at_once} {number}"), range(16)
        )
        hits = [hit for conversation in conversations for hit in conversation]
    work = server.by_replica("prompt_tokens_total") - before
    print(f"{sum(hits)} of {len(hits)} later turns hit; prompt tokens: {work}")
    assert sum(hits) >= 0.9 * 48
    assert len(work) == 2
    assert min(work.values()) >= work.total() / 4


def test_the_sdks_stream_what_a_whole_reply_holds(server):
    bodies = {route: body_for(route, max_tokens=20) for route in APIS}
    whole = {route: text_of(route, server.client.ask(route, {**bodies[route], "seed": 1}, KEY)) for route in APIS}
    openai, anthropic, seeded = server.client.openai("right"), server.client.anthropic("right"), {"seed": 1}
    chunks = openai.chat.completions.create(**bodies[CHAT], extra_body=seeded, stream=True)
    events = openai.responses.create(**bodies[RESPONSES], extra_body=seeded, stream=True)
    with anthropic.messages.stream(**bodies[MESSAGES], extra_body=seeded) as stream:
        streamed = {
            CHAT: "".join(chunk.choices[0].delta.content or "" for chunk in chunks),
            RESPONSES: "".join(event.delta for event in events if event.type == "response.output_text.delta"),
            MESSAGES: stream.get_final_text(),
        }
    assert streamed == whole
    assert all(whole.values())


def test_the_key_the_root_path_and_refusals_work_as_on_one_server(server):
    ask = server.client.ask
    for route in APIS:
        refusal = ask(route, body_for(route), {"x-api-key": "wrong"})
        assert (refusal.status, "API key" in error_of(route, refusal)) == (401, True)
        assert "JSON" in error_of(route, ask(route, b"{", KEY))
    assert ask("/metrics").status == 401
    assert server.by_replica("refused_keys_total").total() == 4
    assert [ask(path).status for path in ("/live", "/ready", "/health", "/llm/", "/llm/health")] == [200] * 5
    assert ask(CHAT, b" " * (MAX_BODY_BYTES + 1), KEY).status == 413
    answer = ask("/llm" + CHAT, body_for(CHAT), {**KEY, "x-request-id": "mine"})
    assert (answer.status, answer.headers.get_all("x-request-id")) == (200, ["mine"])
    server.wait_for_log("[mine]")


@pytest.mark.parametrize("stream", [True, False])
def test_a_dropped_client_cancels_its_work(server, stream):
    before = server.by_replica("generated_tokens_total").total()
    connection = server.client.send(CHAT, body_for(CHAT, **ENDLESS, stream=stream), KEY)
    server.wait_until_running(0, 1)
    connection.close()
    server.wait_until_running(0, 0)
    assert server.by_replica("generated_tokens_total").total() - before < ENDLESS["max_tokens"] / 2


def test_a_killed_replica_fails_only_its_own_requests_and_comes_back(server):
    def start(route, text, stream):
        return route, server.client.send(route, body_for(route, text, **ENDLESS, stream=stream), KEY)

    # Requests with the same messages are one conversation, so these four share a replica.
    doomed = [start(CHAT, "Doomed", stream=False)]
    server.wait_until_running(0, 1)
    doomed += [start(route, "Doomed", stream=True) for route in APIS]
    server.wait_until_running(0, 4)
    _, spared = start(CHAT, "Spared", stream=True)
    server.wait_until_running(1, 4)
    names = server.by_replica("requests_running")
    ((victim, _),) = names.most_common(1)
    (line,) = (line for line in server.log.read_text().splitlines() if f"Replica {victim} has loaded" in line)
    (process,) = (child for child in server.descendants() if f"pid={child.pid})" in line)
    process.kill()

    answers = [(route, Answer.read(connection)) for route, connection in doomed]
    assert [answer.status for _, answer in answers] == [503, 200, 200, 200]
    for route, answer in answers:
        assert error_of(route, answer) == "the replica that had this request has stopped; send the request again"
    created, *_, last, failed = dict(answers)[RESPONSES].events
    assert failed["response"]["id"] == created["response"]["id"]
    assert failed["sequence_number"] == last["sequence_number"] + 1
    assert server.client.ask(CHAT, body_for(CHAT, "Doomed"), KEY).status == 200
    server.wait_until_running(1)
    response = spared.getresponse()
    assert all(b'"error"' not in response.readline() for _ in range(100))
    response.close()
    spared.close()

    server.wait_until_running(0, 0)
    for number in range(2):
        assert server.client.ask(CHAT, body_for(CHAT, f"Afterwards {number}"), KEY).status == 200
    (newcomer,) = server.by_replica("requests_running").keys() - names.keys()
    assert server.by_replica("generated_tokens_total")[newcomer] > 0


def test_joining_a_cluster_does_not_replace_the_model_that_it_serves(server, launch, model):
    with launch(model, "--ray-address", server.ray_address, port=server.client.port) as second:
        assert second.process.wait(PATIENCE_S) == 1
        assert "already has an application named monolane" in second.log.read_text()
    assert server.client.ask("/ready").status == 200


def test_the_manuals_serve_config_runs(server, model, tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "replicas.md").read_text()
    config = yaml.safe_load(re.search(r"```yaml\n(.*?)```", manual, re.DOTALL)[1])
    (application,) = config["applications"]
    application["args"] |= {"model": str(model), "data-parallel-size": 1}
    application["deployments"][0]["ray_actor_options"] = {"num_cpus": 0, "num_gpus": 0}
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump({**config, "http_options": {"port": server.client.port}}))
    command = [Path(sys.executable).with_name("serve"), "run", "--non-blocking", "--address", server.ray_address]
    # The raylet's environment has the cluster's token, and keeps Ray's own command to loopback too.
    environment = server.descendants("raylet")[0].environ()
    subprocess.run([*command, tmp_path / "serve.yaml"], env=environment, check=True, timeout=PATIENCE_S)
    wait_until(lambda: server.client.ask("/qwen/ready").status == 200, PATIENCE_S)
    assert server.client.ask("/qwen/v1/models").json["data"][0]["max_model_len"] == 32_000
    assert server.client.ask("/qwen" + CHAT, body_for(CHAT)).status == 200


def test_sigterm_drains_and_leaves_no_process(server):
    endless = server.client.send(MESSAGES, body_for(MESSAGES, **ENDLESS, stream=True), KEY)
    server.wait_until_running(0, 1)
    processes = server.descendants()
    server.process.send_signal(signal.SIGTERM)
    wait_until(lambda: server.client.ask("/ready").status == 503)
    assert server.by_replica("requests_running").total() == 1  # a dashboard can watch the drain
    assert error_of(MESSAGES, Answer.read(endless)) == "the server is shutting down"
    assert server.process.wait(PATIENCE_S) == 0
    _, alive = psutil.wait_procs(processes, timeout=30)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    log = server.log.read_text()
    assert ["Draining: " in log, "Traceback" in log, "DeprecationWarning" in log] == [True, False, False]


def test_a_model_that_cannot_be_loaded_is_named_in_one_line(launch, tmp_path):
    (tmp_path / "config.json").write_text("{")
    with launch(tmp_path, "--data-parallel-size", 2) as server:
        assert server.process.wait(PATIENCE_S) == 1
        assert "config.json" in server.log.read_text().splitlines()[-1]
