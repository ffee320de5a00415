"""A tiny Qwen4 in its published layout, from chat messages to logits, with the prefix cache."""

import pytest
import torch

from monolane import LLM, MonolaneError, SamplingParams
from monolane.backends import BackendOptions, open_backend
from monolane.check.compare import forced_logits
from monolane.checkpoint.folder import Checkpoint
from monolane.engine import Engine
from monolane.models import describe
from tests.engine.rig import ask
from tests.support.checkpoints import reference_logits, write_checkpoint
from tests.support.families import write_family

UNTIED = {"indexer_n_heads": 24}  # see tests/models/test_qwen4.py


@pytest.mark.parametrize("family", ["qwen4", "qwen4_moe"])
def test_a_chat_gets_transformers_answer_and_none_of_the_checkpoints_code_runs(tmp_path, smollm2, family):
    write_checkpoint(tmp_path, family, vocab_size=write_family(tmp_path, smollm2, "qwen4"), **UNTIED)
    with LLM(tmp_path, backend="torch", dtype="float32", max_model_len=256) as llm:
        greedy, asked = SamplingParams(temperature=0, max_tokens=6), [{"role": "user", "content": "Go."}]
        result = llm.chat(asked, greedy, chat_template_kwargs={"reasoning_effort": "minimal"})
        prompt = llm._pipeline.tokenizer.decode(result.prompt_token_ids)
    assert "Reasoning effort is set to low." in prompt and prompt.endswith("<think>")
    answer = list(result.outputs[0].token_ids)
    logits = reference_logits(tmp_path, [*result.prompt_token_ids, *answer[:-1]], torch.float32)
    assert logits[-len(answer) :].argmax(dim=1).tolist() == answer


def test_a_cached_turn_gives_cold_logits(tmp_path):
    """It resumes with the n-gram layer's tokens and history, the indexer's keys, and DeltaNet's state."""
    checkpoint = Checkpoint.open(write_checkpoint(tmp_path, "qwen4_moe", **UNTIED))
    engine = Engine(open_backend(checkpoint, describe(checkpoint), BackendOptions(backend="torch", dtype="float32")))
    for pool in engine.backend.network.pools.values():
        pool.fill_(torch.nan)
    text = torch.randint(8, 320, (700,), generator=torch.Generator().manual_seed(0)).tolist()
    expected = reference_logits(tmp_path, text, torch.float32)

    def cached_tokens(length):
        logits = torch.empty(4, 320, device=engine.backend.device)
        answer = ask(engine, text[:length], 4, logits=logits, forced=text[length : length + 4]).wait()
        torch.testing.assert_close(logits.cpu(), expected[length - 1 : length + 3], atol=5e-4, rtol=0)
        return answer.last.cached_tokens

    assert [cached_tokens(length) for length in (440, 440, 690)] == [0, 384, 384]


def test_an_fp8_cache_is_refused(tmp_path):
    with pytest.raises(MonolaneError, match="sparse attention have only a 16-bit cache"):
        LLM(write_checkpoint(tmp_path, "qwen4_moe"), backend="torch", kv_cache_dtype="fp8")


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="the torch backend would need two GPUs, or none")
def test_two_processes_each_hold_half_of_the_table(tmp_path):
    text = list(range(5, 65))
    expected = reference_logits(write_checkpoint(tmp_path, "qwen4_moe", **UNTIED), text[:-1], torch.float32)[-4:]
    with LLM(tmp_path, "torch", "float32", kv_cache_gb=0.01, tensor_parallel_size=2) as llm:
        logits, capacity = forced_logits(llm._pipeline.engine, text, 4), llm._pipeline.info.capacity
    torch.testing.assert_close(logits.cpu(), expected, atol=5e-4, rtol=0)
    assert capacity.offloadable_bytes == (512 // 2 + 1) * 16 * 4
