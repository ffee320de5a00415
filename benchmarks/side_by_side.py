"""Runs the same requests through Monolane's and vLLM's Python APIs, on random weights, greedy and without speculation.

python -m venv vllm-env && vllm-env/bin/pip install vllm
python benchmarks/side_by_side.py Qwen/Qwen3-8B --vllm-python vllm-env/bin/python --out results.jsonl

A model is a name on the Hub, a folder or a config file, and only its config is read. The cells are those of turns.py
but for its last two, and `start` is the time from starting the process to its first token. Both engines compile in a
model's first run, so take `start` from a second. Each cell is printed as a line of JSON, and a table of all follows.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import product
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from monolane import MonolaneError
from monolane.bench.recording import Recorder, add_arguments, option
from monolane.bench.workload import AGENT_ANSWER_TOKENS, Timing, Workload, longest_prompt
from monolane.checkpoint.location import locate_config
from monolane.jit.cache import cache_folder

HERE = Path(__file__).parent
ENGINES = ("monolane", "vllm")
CELLS = "decode:128,decode:32768,cold:128,cold:2048,cold:8192,cold:32768,turn:32768,agent:32768,total:8,total:32"
FIGURES = {"tokens_per_s": "tokens/s", "ttft_ms": "ms", "turn_ms": "ms", "start_s": "s"}
EXIT_S = 60
# By default vLLM's graphs end at twice `max_num_seqs` tokens, and a longer step is then bound by its launches.
VLLM_GRAPH_TOKENS = [1, 2, 4, *range(8, 64, 8), *range(64, 1024, 64), *range(1024, 2049, 256)]

Row = dict[str, Any]


def options_for(engine: str, given: argparse.Namespace) -> dict[str, Any]:
    """Both engines get the same context, cache and batch. The rest is what suits each best for these cells."""
    both = {
        "max_model_len": longest_prompt(given.cells, given.repeats) + AGENT_ANSWER_TOKENS,
        "max_num_seqs": max([size for kind, size in given.cells if kind == "total"], default=1),
        "quantization": given.quantization,
    }
    if engine == "monolane":
        own = {"kv_cache_gb": given.kv_cache_gb, "speculate": "off", "performance_mode": "throughput"}
        return both | own | dict(given.monolane)
    own = {
        "kv_cache_memory_bytes": int(given.kv_cache_gb * 1e9),
        "gpu_memory_utilization": 0.02,  # with the cache's size given, this is only what must be free at its start
        "enable_prefix_caching": True,  # which is off by default for models with recurrent state
        "max_num_batched_tokens": 8192,
        "cudagraph_capture_sizes": VLLM_GRAPH_TOKENS,
        "performance_mode": "interactivity",
        "language_model_only": True,
    }
    return both | own | dict(given.vllm)


def config_folder(model: str) -> Path:
    """A folder with the model's config alone. Its path never changes, since vLLM's compile cache goes by that."""
    config = locate_config(model).read_bytes()
    folder = cache_folder() / "side_by_side" / hashlib.sha256(config).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with NamedTemporaryFile(dir=folder, delete=False) as file:  # another engine may be reading it
        file.write(config)
    Path(file.name).replace(folder / "config.json")
    return folder


class Engine:
    """A model in an engine_process.py."""

    def __init__(self, name: str, model: str, given: argparse.Namespace) -> None:
        self.about: Row = {"model": model, "engine": name, "options": options_for(name, given), "random_weights": True}
        if name == "vllm":  # these turn its kernels on and off
            switches = {key: value for key, value in os.environ.items() if key.startswith("VLLM_")}
            self.about["environment"] = {key: value for key, value in switches.items() if value in ("0", "1", "skip")}
        self._python = given.vllm_python if name == "vllm" else sys.executable
        self._held = ExitStack()

    def start(self) -> Row:
        command = [self._python, HERE / "engine_process.py", self.about["engine"], config_folder(self.about["model"])]
        command.append(json.dumps(self.about["options"]))
        start_s = time.perf_counter()
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._held.callback(self._stop)
        self.about |= self._reply()
        self.send([[0]], 1)
        return {"cell": "start", "start_s": round(time.perf_counter() - start_s, 1)}

    def send(self, prompts: list[list[int]], tokens: int) -> Timing:
        print(json.dumps([prompts, tokens]), file=self._process.stdin, flush=True)
        return Timing(**self._reply())

    def close(self) -> None:
        self._held.close()

    def _reply(self) -> Any:
        assert self._process.stdout is not None
        if not (line := self._process.stdout.readline()):
            raise MonolaneError(f"its process ended with status {self._process.wait()}: the log above says why")
        return json.loads(line)

    def _stop(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=EXIT_S)  # it ends with its input
        self._process.kill()


def measure(engines: list[Engine], given: argparse.Namespace) -> Iterator[Row]:
    """Starts the engines together, then times each while the others are idle. A failure is a row like any other."""
    with ExitStack() as running:
        for engine in engines:
            running.callback(engine.close)
        with ThreadPoolExecutor(len(engines)) as threads:
            starts = [threads.submit(engine.start) for engine in engines]
        for engine, start in zip(engines, starts, strict=True):
            try:
                yield engine.about | start.result() | {"started_together": len(engines)}
                workload = Workload(engine.send)
                for kind, size in given.cells:
                    yield engine.about | workload.cell(kind, size, given.repeats)
            except (MonolaneError, OSError) as error:
                yield engine.about | {"error": str(error)}


def table(rows: list[Row]) -> str:
    """In Markdown, with a column for each model. A cell that an engine did not finish has a dash."""
    models = list(dict.fromkeys(row["model"] for row in rows))
    figures = {
        (f"{row['cell']}, {unit}", row["model"], row["engine"]): f"{row[key]:,.0f}"
        for row in rows
        for key, unit in FIGURES.items()
        if key in row
    }
    lines = [["Monolane / vLLM", *models], ["---", *["--:"] * len(models)]]
    for cell in dict.fromkeys(cell for cell, _, _ in figures):
        pairs = (" / ".join(figures.get((cell, model, engine), "-") for engine in ENGINES) for model in models)
        lines.append([cell, *pairs])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--engine", choices=ENGINES, help="run only this one")
    parser.add_argument("--vllm-python", default=sys.executable, help="the Python that has vLLM")
    parser.add_argument("--kv-cache-gb", type=float, default=12.0, help="for each engine: %(default)s if unset")
    parser.add_argument("--quantization", choices=["fp8"], help="have both quantise while loading")
    parser.add_argument("--together", action="store_true", help="load all at once, which is quicker but slows `start`")
    for name in ENGINES:
        parser.add_argument(
            f"--{name}", type=option, action="append", default=[], metavar="NAME=VALUE", help="for its LLM"
        )
    add_arguments(parser, CELLS, Workload.KINDS)
    given = parser.parse_args(arguments)
    names = [given.engine] if given.engine else ENGINES
    engines = [Engine(name, model, given) for model, name in product(given.models, names)]
    recorder, rows = Recorder(given.out, HERE, given.commit), []
    for group in [engines] if given.together else [[engine] for engine in engines]:
        for row in measure(group, given):
            recorder.add(row)
            rows.append(row)
    print(table(rows), file=sys.stderr)
    if failed := [f"{row['engine']} on {row['model']}: {row['error']}" for row in rows if "error" in row]:
        sys.exit("\n".join(failed))


if __name__ == "__main__":
    main(sys.argv[1:])
