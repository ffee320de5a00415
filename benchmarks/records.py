"""Runs the table of docs/performance.md on the card at hand, on random weights, and writes its results file.

python benchmarks/records.py [--drafts] [--only TEXT] [--out FILE] [--flags "FLAGS OF monolane bench"]
"""

import argparse
import io
import json
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

import typer

from monolane.bench.conditions import conditions
from monolane.bench.shapes import SHAPES
from monolane.bench.subject import free_memory
from monolane.cli import app

HERE = Path(__file__).parent
LANE = "one lane of Laneformer-2B"
_TO_8K, _TO_32K, _TO_128K = (f"--cached --context 128,2048,8192{more}" for more in ("", ",32768", ",32768,131072"))
RUNS = (
    f"Llama-3.2-1B {_TO_128K} --profile",
    "Llama-3.2-1B --temperature 0.7 --top-p 0.9",
    "Llama-3.2-1B --temperature 0.6 --top-p 0.95 --top-k 20",
    "Llama-3.2-1B --quantization int4",
    "Llama-3.2-1B --http --context 32768",
    *(f"{shape} {flags}" for shape in ("Dense-2B", "Laneformer-2B") for flags in ("", "--quantization fp8")),
    "Dense-2B --quantization int4",
    "Laneformer-2B --quantization int4 --profile",
    *(f"{shape} {_TO_8K}" for shape in ("Qwen3-0.6B", "Qwen2.5-Coder-1.5B", "Qwen3-1.7B", "Llama-3.1-8B", "Qwen3-8B")),
    *(f"Qwen3-8B --quantization {kind}" for kind in ("fp8", "int4")),
    f"gpt-oss-20b {_TO_32K}",
    *(f"{shape} {_TO_32K} --profile" for shape in ("gpt-oss-120b", "Qwen3-Coder-Next-FP8")),
    f"Qwen3-Coder-30B-A3B-FP8 {_TO_128K} --profile",
    "Qwen3-Coder-30B-A3B-FP8 --kv-cache-dtype fp8 --cached --context 131072",
    "Qwen3-Coder-30B-A3B",
    "Qwen3.6-35B-A3B",
    f"GLM-4.7-Flash {_TO_32K}",
    *(f"Kimi-K2.6 {portion}" for portion in ("--stored-experts 64", "--rank-of 8")),
    "DeepSeek-V4-Flash --stored-experts 224 --cached --context 128,131072",
    "DeepSeek-V4-Flash --rank-of 8 --profile",
    f"Qwen4-35B-A3B --quantization fp8 {_TO_128K}",
    "Qwen4-35B-A3B --quantization fp8 --table-memory host",
    "Qwen4-35B-A3B-FP8",
    LANE,
)
_CONTEXTS = "--quantization fp8 --context 128,32768,131072"
DRAFT_RUNS = (
    f"Qwen3.6-35B-A3B {_CONTEXTS} --draft-tokens 3 --acceptance 3 --profile",
    f"Qwen3.8-27B {_CONTEXTS} --draft-tokens 3 --acceptance 3",
    f"Qwen3.8-27B {_CONTEXTS} --draft-model Qwen3.8-27B-DFlash2 --acceptance 4",
    "Qwen3.8-27B --quantization int4 --draft-model Qwen3.8-27B-DFlash2 --draft-quantization int4 --acceptance 4",
    "Qwen4-35B-A3B --quantization fp8 --draft-tokens 3 --acceptance 3",
    "Dense-2B --concurrency 8",
    "gpt-oss-120b --concurrency 8",
    "Qwen3.6-35B-A3B --quantization fp8 --speculate mtp",  # what drafts cost when they nearly all fail
)


def lane_config() -> dict[str, Any]:
    """What each of eight GPUs would run, but for the exchange between them: an eighth of all but the width."""
    whole = SHAPES["Dense-2B"]
    cut = ("intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
    return whole | {size: whole[size] // 8 for size in cut}


def bench(run: str, flags: list[str]) -> Iterator[dict[str, Any]]:
    """A run that fails, as one that does not fit the card does, says why and gives no rows."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()) as printed, suppress(typer.Exit):
        lane = Path(folder) / "lane.json"
        lane.write_text(json.dumps(lane_config()))
        words = [str(lane)] if run == LANE else run.split()
        app(["bench", *words, "--random-weights", "--json", *flags], standalone_mode=False)
    free_memory()  # so that the next run's `extra_gpu_bytes` is its own
    for row in map(json.loads, printed.getvalue().splitlines()):
        yield row | {"model": LANE, "projection": True} if run == LANE else row


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--drafts", action="store_true", help="run the table of drafts, into results/drafts")
    parser.add_argument("--only", default="", help="run only the rows that hold this text")
    parser.add_argument("--out", type=Path, help="results/CARD.jsonl if unset")
    parser.add_argument("--flags", default="", help="for every run")
    parser.add_argument("--commit", help="to record, where the tree is no git checkout")
    given = parser.parse_args(arguments)
    if given.only and not given.out:
        parser.error("--only needs --out, so that a part does not replace the whole")
    about, lines = conditions(HERE, given.commit), []
    folder = HERE / "results" / ("drafts" if given.drafts else "")
    for run in (run for run in (DRAFT_RUNS if given.drafts else RUNS) if given.only in run):
        for row in bench(run, given.flags.split()):
            lines.append(json.dumps(row | {"run": run} | about) + "\n")
            print(lines[-1], end="", flush=True)
            card = re.sub(r"\W+", "-", row["device"].removeprefix("NVIDIA ").lower())
            (given.out or folder / f"{card}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main(sys.argv[1:])
