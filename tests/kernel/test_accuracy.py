"""The kernel's logits against transformers. Every compared position goes through the kernel, not through prefill."""

import pytest
import torch
from transformers import AutoTokenizer

from monolane import LLM, SamplingParams
from monolane.check.compare import Reference
from monolane.checkpoint.folder import Checkpoint
from tests.support.checkpoints import write_checkpoint
from tests.support.kernel import BACKENDS, MACHINES, forced, open_kernel, prefilled, random_tokens, reference

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}
LINEAR = {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}


def sizes(hidden, mlp, heads, kv_heads, head_dim):
    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
    return dict(zip(names, (hidden, mlp, heads, kv_heads, head_dim), strict=True))


FAMILIES = {
    "llama": sizes(128, 176, 4, 2, 64) | {"rope_parameters": LLAMA3, "tie_word_embeddings": True},
    "qwen2": sizes(96, 160, 6, 1, 16)
    | {"rope_parameters": YARN, "use_sliding_window": True, "sliding_window": 300, "max_window_layers": 1},
    "qwen3": sizes(64, 96, 4, 2, 128) | {"vocab_size": 331},
    "mistral": sizes(80, 112, 3, 3, 96) | {"rope_parameters": LINEAR, "sliding_window": 150, "dtype": torch.float16},
}

# Each stretches something in the kernel: (settings, SMs in the simulator, its shared memory in KB).
ODD_SHAPES = {
    "widths_with_ragged_chunks_and_windows": (sizes(576, 4880, 3, 3, 48) | {"num_hidden_layers": 1}, 5, 80),
    "hidden_wider_than_a_window": (sizes(4176, 32, 2, 1, 32) | {"num_hidden_layers": 1, "vocab_size": 530}, 8, 227),
    "more_heads_than_sms_with_biases": (sizes(80, 96, 5, 5, 80) | {"attention_bias": True, "mlp_bias": True}, 3, 227),
    "eleven_queries_a_head_of_256": (sizes(176, 48, 11, 1, 256) | {"num_hidden_layers": 1}, 3, 227),
    "more_sms_than_tiles_or_lanes": (sizes(32, 48, 2, 1, 16) | {"num_hidden_layers": 1, "vocab_size": 50}, 35, 80),
}


def compare(folder, backend, context, positions):
    tokens = random_tokens(backend, context + positions)
    logits = forced(backend, tokens, prefilled(backend, tokens[:context], positions), positions)
    return reference(folder, backend, tokens, positions).compare(logits)


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_within_the_bound(family, machine, tmp_path):
    """The positions go from one split to several, and on past the windows."""
    folder = write_checkpoint(tmp_path, family, **FAMILIES[family])
    comparison = compare(folder, open_kernel(folder, machine), context=240, positions=300)
    assert comparison.passed, comparison


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_within_the_bound_at_32k(family, tmp_path):
    settings = FAMILIES[family] | {"max_position_embeddings": 40_000}
    if "sliding_window" in settings:
        settings["sliding_window"] = 4096
    folder = write_checkpoint(tmp_path, family, **settings)
    backend = open_kernel(folder, "cuda")
    tokens = random_tokens(backend, 32_768 + 300)
    logits = forced(backend, tokens, prefilled(backend, tokens[:-300], 300), 300)
    comparison = Reference.compute(Checkpoint.open(folder), tokens, 300, backend.dtype, backend.device).compare(logits)
    assert comparison.passed, comparison


@pytest.mark.slow
@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("shape", ODD_SHAPES)
def test_odd_shapes_are_within_the_bound(shape, machine, tmp_path):
    settings, sms, shared_kb = ODD_SHAPES[shape]
    folder = write_checkpoint(tmp_path, **settings)
    comparison = compare(folder, open_kernel(folder, machine, sms=sms, shared_kb=shared_kb), context=1015, positions=16)
    assert comparison.passed, comparison


@pytest.mark.parametrize("machine", MACHINES)
def test_a_window_of_four_holds_four_keys_from_the_first_token_on(machine, tmp_path):
    folder = write_checkpoint(tmp_path, "mistral", sliding_window=4)
    comparison = compare(folder, open_kernel(folder, machine), context=1, positions=40)
    assert comparison.passed, comparison


def zero_the_keys(backend, pages):
    (pool,) = backend.network.pools.values()
    pool[:, :, :, :, 0] = 0


def swap_in_a_wrong_page(backend, pages):
    pages[0][1] = pages[0][0]


def turn_by_the_next_position(backend, pages):
    (table,) = backend.network.rope_tables.values()
    table.copy_(table.roll(-1, dims=0))


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("damage", [zero_the_keys, swap_in_a_wrong_page, turn_by_the_next_position])
def test_the_bound_catches(damage, machine, tmp_path):
    folder = write_checkpoint(tmp_path, **FAMILIES["llama"])
    backend = open_kernel(folder, machine)
    tokens = random_tokens(backend, 330)
    pages = prefilled(backend, tokens[:-30], 30)
    damage(backend, pages)
    assert reference(folder, backend, tokens, 30).compare(forced(backend, tokens, pages, 30)).ratio > 3


@pytest.mark.parametrize(("machine", "positions"), [("sim", 4), pytest.param("cuda", 400, marks=pytest.mark.gpu)])
def test_smollm2_is_within_the_bound(machine, positions, smollm2):
    text = (smollm2 / "config.json").read_text() + "def is_prime(n):\n    return all(n % d for d in range(2, n))\n" * 9
    tokens = AutoTokenizer.from_pretrained(smollm2).encode(text)[: 30 + positions]
    backend = open_kernel(smollm2, machine, max_model_len=512)
    logits = forced(backend, tokens, prefilled(backend, tokens[:30], positions), positions)
    comparison = reference(smollm2, backend, tokens, positions).compare(logits)
    assert comparison.passed, comparison


@pytest.mark.parametrize("machine", BACKENDS)
def test_smollm2_answers_a_chat_in_one_launch(machine, smollm2):
    with LLM(smollm2, backend=machine, max_model_len=512) as llm:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        out = llm.chat(question, SamplingParams(temperature=0, max_tokens=6))
        assert out.text == "The capital of France is Paris"
        assert out.stats.backend == machine
        assert llm._pipeline.engine.backend.kernel.launches == 1
