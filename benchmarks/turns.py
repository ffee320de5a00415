"""Times first tokens and concurrent requests through `LLM`, on random weights, greedy and without speculation.

python benchmarks/turns.py SHAPE... [--cells cold:128,total:32] [--set kv_cache_gb=12] [--out FILE]

A cell is one of these kinds and a number N. Prompts are random ids, so they share nothing unless the kind says so.

  cold:N    milliseconds to the first token of a prompt of N tokens
  turn:N    the same for 800 new tokens after N or more cached ones
  agent:N   milliseconds for the whole of such a turn, with an answer of 500 tokens
  decode:N  tokens/s of one request after N tokens
  total:N   tokens/s in all of N requests of 128 + 256 tokens that are sent together, their prefill included
  beside:N  a stream's longest gap, and the share of its speed that it keeps, beside a cold prompt of N tokens
  behind:N  milliseconds to the first token of a prompt of 128 tokens that is sent just after one of N

Each shape gives a line of JSON with its loading time, and each cell one with the medians and all samples. The first
sample warms up and is left out of the medians. It is far from the others if a request had to wait for a compiler.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from monolane import LLM, SamplingParams
from monolane.bench.recording import Recorder, add_arguments, option
from monolane.bench.shapes import shape_folder
from monolane.bench.workload import ANSWER_TOKENS, SHORT_TOKENS, Sample, Timing, Workload, longest_prompt

CELLS = "cold:128,cold:8192,cold:32768,turn:32768,decode:128,total:8,total:32,beside:32768,behind:32768"
STREAM_TOKENS = 8192  # the room for an answer that must outlast a long prefill
HEAD_START_S = 0.02  # by when a long prompt's prefill has begun


class SharedWorkload(Workload):
    """Adds the cells in which a long prompt shares the engine with a short request."""

    KINDS = (*Workload.KINDS, "beside", "behind")

    def __init__(self, llm: LLM) -> None:
        super().__init__(self._generate)
        self._llm = llm

    def beside(self, tokens: int) -> Iterator[Sample]:
        with ThreadPoolExecutor(1) as thread:
            while True:
                long_prompt = self._prompt(tokens)
                with closing(self._llm.stream(self._prompt(SHORT_TOKENS), _greedy(STREAM_TOKENS))) as stream:
                    arrivals = ((time.perf_counter(), len(delta.token_ids)) for delta in stream if delta.token_ids)
                    alone = _take(arrivals, lambda taken: len(taken) > 1 and _count(taken) >= ANSWER_TOKENS)
                    prefill = thread.submit(self._seconds, long_prompt)
                    shared = alone[-1:] + _take(arrivals, lambda _: prefill.done())  # noqa: B023
                yield {
                    "longest_gap_ms": 1e3 * max(later - earlier for (earlier, _), (later, _) in pairwise(shared)),
                    "share_of_speed": _speed(shared) / _speed(alone),
                    "tokens_per_s": _speed(shared),
                    "prompt_ttft_ms": 1e3 * prefill.result(),
                }

    def behind(self, tokens: int) -> Iterator[Sample]:
        with ThreadPoolExecutor(1) as thread:
            while True:
                prefill = thread.submit(self._seconds, self._prompt(tokens))
                time.sleep(HEAD_START_S)
                short_s = self._seconds(self._prompt(SHORT_TOKENS))
                yield {"ttft_ms": 1e3 * short_s, "prompt_ttft_ms": 1e3 * prefill.result()}

    def _generate(self, prompts: list[list[int]], tokens: int) -> Timing:
        """Each request but the first has a thread of its own, as separate clients would."""
        generate = partial(self._llm.generate, sampling_params=_greedy(tokens))
        with ThreadPoolExecutor(len(prompts)) as threads:
            start_s, others = time.perf_counter(), threads.map(generate, prompts[1:])
            outputs = [generate(prompts[0]), *others]
            seconds, lengths = time.perf_counter() - start_s, [len(each.token_ids) for each in outputs]
        return Timing(seconds, lengths, sum(each.stats.cached_tokens for each in outputs))

    def _seconds(self, prompt: list[int]) -> float:
        return self._time([prompt]).seconds


Arrivals = list[tuple[float, int]]  # when a stream gave tokens, and how many


def _take(arrivals: Iterator[tuple[float, int]], enough: Callable[[Arrivals], bool]) -> Arrivals:
    taken: Arrivals = []
    for arrival in arrivals:
        taken.append(arrival)
        if enough(taken):
            return taken
    raise SystemExit(f"the stream's {STREAM_TOKENS} tokens ended before the measurement did")


def _count(arrivals: Arrivals) -> int:
    """Of the tokens that came after the first arrival."""
    return sum(count for _, count in arrivals[1:])


def _speed(arrivals: Arrivals) -> float:
    return _count(arrivals) / (arrivals[-1][0] - arrivals[0][0])


def _greedy(tokens: int) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)


def measure(shape: str, given: argparse.Namespace) -> Iterator[dict[str, Any]]:
    positions = longest_prompt(given.cells, given.repeats) + STREAM_TOKENS
    options: dict[str, Any] = {"max_model_len": positions, "speculate": "off"} | dict(given.set)
    about = {"shape": shape, "layers": given.layers, "options": options, "random_weights": True}
    with shape_folder(shape, positions, given.layers) as folder:
        start_s = time.perf_counter()
        with LLM(folder, random_weights=True, **options) as llm:
            yield about | {"cell": "load", "load_s": round(time.perf_counter() - start_s, 2)}
            workload = SharedWorkload(llm)
            for kind, size in given.cells:
                yield {"shape": shape, **workload.cell(kind, size, given.repeats)} | about


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="+", metavar="SHAPE", help="as for monolane bench: a name, or a config")
    parser.add_argument("--set", type=option, action="append", default=[], metavar="NAME=VALUE", help="for LLM")
    parser.add_argument("--layers", type=int, help="cut the model to so many, for a quick look")
    add_arguments(parser, CELLS, SharedWorkload.KINDS)
    given = parser.parse_args(arguments)
    recorder = Recorder(given.out, Path(__file__).parent, given.commit)
    for shape in given.shapes:
        for row in measure(shape, given):
            recorder.add(row)


if __name__ == "__main__":
    main(sys.argv[1:])
