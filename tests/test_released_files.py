"""What users stored with the first release, c081f2c, still opens.

That release wrote everything in released/: a small random Laneformer, its own greedy answer to a prompt in FP32, and a
replay file. Never write them again. A later release's files go beside them.
"""

import json
from pathlib import Path

import pytest
import torch

from monolane import LLM, SamplingParams
from monolane.bench.edits import Edit, read_edits
from monolane.laneformer import LaneformerForCausalLM

FILES = Path(__file__).parent / "released"
ANSWER = json.loads((FILES / "answer.json").read_text())


def answer_of(backend, dtype):
    with LLM(FILES / "laneformer", backend=backend, dtype=dtype, kv_cache_gb=0.01) as llm:
        params = SamplingParams(temperature=0, max_tokens=len(ANSWER["tokens"]), logprobs=0)
        return llm.generate(ANSWER["prompt"], params)


def test_its_laneformer_gives_its_tokens_and_logprobs():
    output = answer_of("torch", "float32")
    assert output.token_ids == ANSWER["tokens"]
    logprobs = [each[token] for each, token in zip(output.logprobs, output.token_ids, strict=True)]
    assert logprobs == pytest.approx(ANSWER["logprobs"], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_its_laneformer_gives_its_tokens_in_the_kernel(backend):
    """Each leads the next likeliest by over 0.2 nats, which rounding to 16 bits does not overturn."""
    assert answer_of(backend, "bfloat16").token_ids == ANSWER["tokens"]


def test_its_laneformer_opens_whole_for_more_training():
    model, report = LaneformerForCausalLM.from_pretrained(
        FILES / "laneformer", dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    logits = model(torch.tensor([ANSWER["prompt"] + ANSWER["tokens"][:-1]])).logits
    assert logits[0, len(ANSWER["prompt"]) - 1 :].argmax(dim=1).tolist() == ANSWER["tokens"]


def test_its_replay_file_gives_its_edits():
    edits = [Edit("naïve.py", 'x = "é"\r\n', 'x = "ü\u2028"\r\n'), Edit("a/b.c", "int a;\n", "long a;\n")]
    assert read_edits(FILES / "edits.jsonl") == edits
