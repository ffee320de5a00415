"""The time that Ray Serve's hop adds to a first token, and to a stream of 3,000 tokens/s.

python benchmarks/replicas.py [MODEL]

The same app is served directly and then as one replica, each from a process of its own. Only MODEL's tokenizer and
template matter: a clock stands in for the engine, so that a CPU can give the pace of a GPU.
"""

import argparse
import http.client
import json
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from monolane import replicas
from monolane.server import ServerOptions, load_and_serve

TOKENS_PER_S = 3000
STREAM_TOKENS = 3000
FIRST_TOKEN_TRIALS, STREAM_TRIALS = 30, 3
PROMPTS = {"a short prompt": "Hello", "a prompt of 16 KB": "def f(x): return x + 1  # text\n" * 520}


def open_clocked(model: str) -> Any:
    """A pipeline whose first token comes at once, and the others at `TOKENS_PER_S`."""
    from types import SimpleNamespace

    from monolane.backends import BackendOptions
    from monolane.engine.request import Request, Update
    from monolane.jobs import Token
    from monolane.llm.pipeline import Pipeline

    pipeline: Any = Pipeline.open(model, BackendOptions(backend="torch"))
    token = Token(pipeline.tokenizer.encode_shielded(" word")[0])

    def tick(count: int, on_update: Callable[[Update], None]) -> None:
        start_s, sent = time.perf_counter(), 0
        while sent < count:
            due = min(count, 1 + int((time.perf_counter() - start_s) * TOKENS_PER_S))
            on_update(Update(tokens=[token] * (due - sent), time_s=time.perf_counter()))
            sent = due
            time.sleep(0.001)
        on_update(Update(time_s=time.perf_counter(), finish="length"))

    def submit(request: Request, on_update: Callable[[Update], None]) -> Any:
        threading.Thread(target=tick, args=(request.max_tokens, on_update)).start()
        return SimpleNamespace(cancel=lambda: None)

    pipeline.engine.submit = submit
    return pipeline


@contextmanager
def started(model: str, way: str) -> Iterator[tuple[subprocess.Popen[bytes], int]]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    with subprocess.Popen([sys.executable, __file__, model, "--serve", way, "--port", str(port)]) as server:
        try:
            yield server, port
        finally:
            server.terminate()


def connect(server: subprocess.Popen[bytes], port: int) -> http.client.HTTPConnection:
    while server.poll() is None:
        connection = http.client.HTTPConnection("127.0.0.1", port)
        with suppress(OSError):
            connection.request("GET", "/ready")
            response = connection.getresponse()
            if response.read() and response.status == 200:
                return connection
        connection.close()
        time.sleep(0.5)
    raise SystemExit("a server did not start")


def stream(connection: http.client.HTTPConnection, prompt: str, tokens: int) -> list[float]:
    """When each token arrived, in ms from the request."""
    body = json.dumps({"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens, "stream": True})
    start_s = time.perf_counter()
    connection.request("POST", "/v1/chat/completions", body)
    lines = connection.getresponse()
    arrivals = [ms for line in lines for ms in [1000 * (time.perf_counter() - start_s)] * line.count(b"word")]
    if len(arrivals) != tokens:
        raise SystemExit(f"{len(arrivals)} of {tokens} tokens came")
    return arrivals


def measure(connection: http.client.HTTPConnection) -> dict[str, float]:
    figures = {}
    for name, prompt in PROMPTS.items():
        trials = [stream(connection, prompt, 1)[0] for _ in range(FIRST_TOKEN_TRIALS)]
        figures[f"First token after {name}, median"] = statistics.median(trials)
    streams = [stream(connection, "Hello", STREAM_TOKENS) for _ in range(STREAM_TRIALS)]
    delays = [ms - 1000 * at / TOKENS_PER_S for arrivals in streams for at, ms in enumerate(arrivals)]
    return figures | {
        f"The last of {STREAM_TOKENS:,} tokens, median": statistics.median(arrivals[-1] for arrivals in streams),
        "A token's delay behind the clock, median": statistics.median(delays),
        "The same, 99th percentile": statistics.quantiles(delays, n=100)[-1],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--serve", choices=["direct", "replica"], help=argparse.SUPPRESS)
    parser.add_argument("--port", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    model = arguments.model
    if arguments.serve:
        options = ServerOptions(port=arguments.port, log_level="warning")
        if arguments.serve == "direct":
            load_and_serve(lambda: open_clocked(model), options)
        else:
            replicas.serve(lambda: open_clocked(model), options, replicas.ReplicaOptions(gpus=0))
        return
    with started(model, "direct") as one, started(model, "replica") as other:
        connections = [connect(*one), connect(*other)]  # both are idle before either is timed
        direct, hopped = map(measure, connections)
    print("| ms | Direct | Through Ray Serve | Added |\n|---|--:|--:|--:|")
    for name, ms in direct.items():
        print(f"| {name} | {ms:,.1f} | {hopped[name]:,.1f} | {hopped[name] - ms:,.1f} |")


if __name__ == "__main__":
    main()
