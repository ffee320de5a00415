"""Monolane runs for real, on a tiny shape. vLLM needs a GPU, so a module with a known pace stands in for it."""

import json
import os

import pytest

from benchmarks import side_by_side
from monolane.bench.shapes import SHAPES

TOKEN_S = 1e-3
STAND_IN = f"""
import time
from types import SimpleNamespace as SamplingParams

__version__ = "0.0"

class LLM:
    def __init__(self, folder, most_tokens=1000, **options):
        print("loading", folder)
        self.most_tokens = most_tokens

    def apply_model(self, function):
        pass

    def generate(self, prompts, params, use_tqdm):
        time.sleep(0.1 + {TOKEN_S} * params.max_tokens)
        answer = SamplingParams(token_ids=[0] * min(params.max_tokens, self.most_tokens))
        return [SamplingParams(outputs=[answer], num_cached_tokens=None) for _ in prompts]
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 16, "vocab_size": 30_000}
    (config := tmp_path / "tiny.json").write_text(json.dumps(SHAPES["Dense-2B"] | sizes))
    (tmp_path / "vllm.py").write_text(STAND_IN)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    out = tmp_path / "results" / "rows.jsonl"

    def rows():
        return [json.loads(line) for line in out.read_text().splitlines()]

    def run(flags):
        side_by_side.main([str(config), "--repeats", "1", "--kv-cache-gb", "0.05", "--out", str(out), *flags.split()])
        return rows()

    run.rows = rows
    return run


@pytest.mark.slow
def test_both_engines_get_every_cell_and_the_table_has_both(run, monkeypatch, capsys):
    monkeypatch.setenv("VLLM_USE_FLASHINFER_SAMPLER", "0")
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    rows = run("--together --cells decode:16,agent:256,total:2 --monolane backend=torch")
    ours, theirs = ({row["cell"]: row for row in rows if row["engine"] == name} for name in ("monolane", "vllm"))
    assert list(ours) == list(theirs) == ["start", "decode:16", "agent:256", "total:2"]
    assert ours["agent:256"]["samples"]["cached_tokens"] == [256, 1024]
    assert theirs["decode:16"]["tokens_per_s"] == pytest.approx(1 / TOKEN_S, rel=0.2)
    assert theirs["agent:256"]["turn_ms"] == pytest.approx(1e3 * (0.1 + 500 * TOKEN_S), rel=0.2)
    assert (theirs["start"]["vllm"], theirs["start"]["environment"]) == ("0.0", {"VLLM_USE_FLASHINFER_SAMPLER": "0"})
    speeds = (f"{each['total:2']['tokens_per_s']:,.0f}" for each in (ours, theirs))
    assert f"| total:2, tokens/s | {' / '.join(speeds)} |" in capsys.readouterr().err


def test_vllm_gets_the_same_folder_again_so_that_it_finds_what_it_has_compiled(run, capfd):
    for _ in range(2):
        run("--engine vllm --cells cold:8")
    first, second = (line for line in capfd.readouterr().err.splitlines() if line.startswith("loading"))
    assert first == second


@pytest.mark.parametrize(
    ("flags", "cause", "kept"),
    [
        ("--vllm most_tokens=9", "an answer ended after 9 of the 256 tokens", ["start", "cold:8"]),
        ("--vllm folder=twice", "its process ended with status 1", []),
        ("--vllm-python no-such-python", "no-such-python", []),
    ],
)
def test_a_failure_is_recorded_after_the_cells_that_finished(run, flags, cause, kept):
    with pytest.raises(SystemExit, match=cause):
        run(f"--engine vllm --cells cold:8,total:2 {flags}")
    *finished, failure = run.rows()
    assert [row["cell"] for row in finished] == kept
    assert cause in failure["error"]
