"""What a format costs in quality: greedy answers to OpenAI's HumanEval, and the perplexity of its own solutions.

python benchmarks/humaneval.py answer MODEL [--quantization KIND] [--kv-cache-dtype fp8] > answers.json
python benchmarks/humaneval.py baseline MODEL > answers.json    # the same in transformers, with no perplexity
python benchmarks/humaneval.py score answers.json... > benchmarks/results/quality/humaneval.jsonl

`score` runs code that a model wrote, so it is a step of its own, which needs Linux's `unshare` and no GPU.
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any, get_args

import torch
import transformers
from human_eval.data import read_problems
from transformers import AutoModelForCausalLM, AutoTokenizer

from monolane import LLM, SamplingParams
from monolane.backends.options import BackendOptions, Quantization
from monolane.bench.recording import Recorder
from monolane.llm.events import Started, Stats
from monolane.llm.pipeline import Pipeline
from monolane.llm.request import Completion, Turn

Problem = dict[str, str]

_REQUEST = "Complete this Python function. Reply with the whole function in one code block.\n\n```python\n{}```"
_ANSWER_TOKENS = 768
_CONTEXT_TOKENS = 2048
_CACHE_GB = 2.0  # small enough for several formats to share a card
_BASELINE_BATCH = 64
_LIMIT_S = 10
_LIMIT_BYTES = 2 << 30
# No network, and every process that the program starts ends with it.
_SANDBOX = ("unshare", "--map-root-user", "--net", "--pid", "--kill-child", "prlimit", f"--as={_LIMIT_BYTES}")
_PASSED = "passed.txt"  # a program that exits early, with whatever status, has not written it


def answer(
    model: str, quantization: Quantization | None, problems: list[Problem], kv_cache_dtype: str = "auto"
) -> dict[str, Any]:
    options: dict[str, Any] = {"quantization": quantization, "max_model_len": _CONTEXT_TOKENS, "kv_cache_gb": _CACHE_GB}
    options["kv_cache_dtype"] = kv_cache_dtype
    started_s = time.perf_counter()
    with LLM(model, **options) as llm:
        load_s = time.perf_counter() - started_s
        params = SamplingParams(temperature=0, max_tokens=_ANSWER_TOKENS)
        outputs = [llm.chat(_chat(problem), params) for problem in problems]  # one at a time, to time one request
    with closing(Pipeline.open(model, BackendOptions(**options), prefix_cache=False)) as pipeline:
        logprobs = [each for problem in problems for each in _solution_logprobs(pipeline, problem)]
    return {
        "model": model,
        "quantization": quantization,
        "kv_cache_dtype": kv_cache_dtype,
        "load_s": round(load_s, 1),
        "decode_tokens_per_s": round(_speed([output.stats for output in outputs]), 1),
        "perplexity": round(math.exp(-fmean(logprobs)), 4),
        "answers": {problem["task_id"]: output.text for problem, output in zip(problems, outputs, strict=True)},
    }


def baseline(model: str, problems: list[Problem]) -> dict[str, Any]:
    tokenizer: Any = AutoTokenizer.from_pretrained(model, padding_side="left")
    network: Any = AutoModelForCausalLM.from_pretrained(model)
    network.to("cuda" if torch.cuda.is_available() else "cpu")
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every length, which is slow
    texts: list[str] = []
    for first in range(0, len(problems), _BASELINE_BATCH):
        chats = [_chat(problem) for problem in problems[first : first + _BASELINE_BATCH]]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        ids = network.generate(**prompts.to(network.device), do_sample=False, max_new_tokens=_ANSWER_TOKENS)
        texts += tokenizer.batch_decode(ids[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True)
    answers = {problem["task_id"]: text for problem, text in zip(problems, texts, strict=True)}
    return {"model": model, "transformers": transformers.__version__, "answers": answers}


def _chat(problem: Problem) -> list[dict[str, str]]:
    return [{"role": "user", "content": _REQUEST.format(problem["prompt"])}]


def _speed(stats: list[Stats]) -> float:
    """Of all the answers' tokens but their first, with the default drafts."""
    timed = [(each.generated_tokens - 1, each.decode_tokens_per_s) for each in stats if each.decode_tokens_per_s]
    return sum(tokens for tokens, _ in timed) / sum(tokens / speed for tokens, speed in timed) if timed else 0.0


def _solution_logprobs(pipeline: Pipeline, problem: Problem) -> list[float]:
    """Of each token but the first of the problem's text and its solution. `LLM` gives no logprobs of a prompt."""
    assert pipeline.tokenizer is not None
    prompt = Completion(prompt=pipeline.tokenizer.encode(problem["prompt"] + problem["canonical_solution"]))
    started, *_ = pipeline.start(Turn(input=prompt, params=SamplingParams(max_tokens=1), prompt_logprobs=0))
    assert isinstance(started, Started)
    return [token.logprobs[token.id] for token in started.prompt_logprobs or () if token.logprobs]


def passes(problem: Problem, text: str) -> bool:
    """The answer's first code block follows the problem's own text, which has the imports and any helpers."""
    block = re.search(r"```(?:\w*\n)?(.*?)(?:```|\Z)", text, re.DOTALL)
    ending = f"check({problem['entry_point']})\nopen({_PASSED!r}, 'w').close()"
    return _runs_to_its_end("\n".join((problem["prompt"], block[1] if block else text, problem["test"], ending)))


def _runs_to_its_end(program: str) -> bool:
    with TemporaryDirectory() as folder:
        (Path(folder) / "program.py").write_text(program, encoding="utf-8")
        command = ["timeout", "--signal=KILL", str(_LIMIT_S), *_SANDBOX, sys.executable, "-I", "-S", "program.py"]
        silent: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        subprocess.run(command, cwd=folder, env={"PATH": os.environ["PATH"]}, check=False, **silent)
        return (Path(folder) / _PASSED).exists()


def score(record: dict[str, Any], problems: dict[str, Problem]) -> dict[str, Any]:
    answers = record["answers"]
    first = problems[next(iter(answers))]
    if not passes(first, first["prompt"] + first["canonical_solution"]):
        sys.exit(f"HumanEval's own solution fails here. Does `{' '.join(_SANDBOX)} true` run?")
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        verdicts = list(threads.map(lambda task: passes(problems[task], answers[task]), answers))
    passed = [int(task.rpartition("/")[2]) for task, verdict in zip(answers, verdicts, strict=True) if verdict]
    about = {key: value for key, value in record.items() if key != "answers"}
    return about | {"problems": len(answers), "passed": len(passed), "passed_ids": passed}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    steps = parser.add_subparsers(dest="step", required=True)
    answering = steps.add_parser("answer")
    answering.add_argument("--quantization", choices=get_args(Quantization))
    answering.add_argument("--kv-cache-dtype", choices=("auto", "fp8"), default="auto")
    for step in (answering, steps.add_parser("baseline")):
        step.add_argument("model")
        step.add_argument("--problems", type=int, help="only the first so many")
        step.add_argument("--commit", help="to record, where the tree is no git checkout")
    steps.add_parser("score").add_argument("answers", nargs="+", type=Path)
    given, problems = parser.parse_args(arguments), read_problems()
    if given.step == "score":
        for path in given.answers:
            print(json.dumps(score(json.loads(path.read_bytes()), problems)), flush=True)
        return
    asked, recorder = list(problems.values())[: given.problems], Recorder(None, Path(__file__).parent, given.commit)
    if given.step == "baseline":
        recorder.add(baseline(given.model, asked))
    else:
        recorder.add(answer(given.model, given.quantization, asked, given.kv_cache_dtype))


if __name__ == "__main__":
    main(sys.argv[1:])
