"""Models with recurrent state in the kernel: Gated DeltaNet, gated attention and a shared expert."""

import random

import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNormGated

from monolane.checkpoint.folder import Checkpoint
from monolane.kernel.source import generate
from monolane.models import hybrid
from tests.support.checkpoints import write_checkpoint
from tests.support.kernel import (
    MACHINES,
    assert_within_the_bound,
    decode,
    finish,
    finish_all,
    free_pages,
    mask_of,
    new_job,
    open_kernel,
    prefilled,
    random_tokens,
)
from tests.support.quantized import write_quantized

MODELS = {
    "qwen3_next": {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256},
    "qwen3_5": {"linear_key_head_dim": 48, "linear_value_head_dim": 32, "linear_conv_kernel_dim": 3},
}
SLOTS = (1, 0)


@pytest.fixture(scope="module", params=MACHINES)
def machine(request):
    return request.param


@pytest.fixture(scope="module", params=MODELS)
def checkpoint(request, tmp_path_factory):
    return Checkpoint.open(write_checkpoint(tmp_path_factory.mktemp("model"), request.param, **MODELS[request.param]))


@pytest.fixture(scope="module")
def backend(checkpoint, machine):
    return open_kernel(checkpoint, machine)


@pytest.mark.parametrize("context", [1, 505])
def test_the_logits_are_within_the_bound(context, checkpoint, backend):
    positions = 30 if backend.info.name == "sim" else 300
    assert_within_the_bound(checkpoint, backend, context, positions, slots=SLOTS)


@pytest.mark.slow
def test_a_shared_expert_at_16_bits_beside_int4_ones_is_within_the_bound(machine, tmp_path):
    checkpoint = Checkpoint.open(write_quantized(tmp_path, "awq-32", "qwen3_next", skip=("lm_head", "shared_expert.")))
    assert_within_the_bound(checkpoint, open_kernel(checkpoint, machine), 20, 16, slots=SLOTS)


@pytest.mark.slow
def test_a_sigmoid_on_the_output_is_within_the_bound(machine, tmp_path, monkeypatch):
    """Qwen3.5 has no such switch, so here we take it all the same, and transformers is made to."""
    monkeypatch.setitem(hybrid.hybrid_decoder.__kwdefaults__, "output_gates", ("sigmoid",))
    monkeypatch.setattr(Qwen3_5RMSNormGated, "activation", property(lambda _: "sigmoid", lambda *_: None), False)
    checkpoint = Checkpoint.open(write_checkpoint(tmp_path, "qwen3_5", output_gate_type="sigmoid"))
    assert_within_the_bound(checkpoint, open_kernel(checkpoint, machine), 20, 16, slots=SLOTS)


@pytest.mark.slow
def test_a_loop_of_mixed_layers_is_within_the_bound(machine, tmp_path):
    """Published hybrids repeat three DeltaNets and an attention, which the kernel runs as one block."""
    layers = {"num_hidden_layers": 8, "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 2}
    checkpoint = Checkpoint.open(write_checkpoint(tmp_path, "qwen3_next", **layers))
    backend = open_kernel(checkpoint, machine)
    assert "Repeat<2, Hybrid<4, " in generate(backend.plan)
    assert_within_the_bound(checkpoint, backend, 20, 16, slots=SLOTS)


def test_neighbours_change_no_bit(backend):
    def start():
        free = free_pages(backend)
        prompts = [(random_tokens(backend, length, length), slots) for length, slots in ((140, SLOTS), (7, (2, 3)))]
        return [
            new_job(backend, ids, prefilled(backend, ids, 5, free, slots), 5, slots=slots) for ids, slots in prompts
        ]

    alone = start()
    expected = [finish(backend.decode([job])) for job in alone]
    together = start()
    assert finish_all(backend.decode(together)) == expected
    assert all(torch.equal(a.logits, b.logits) for a, b in zip(alone, together, strict=True))


def test_a_pass_whose_mask_was_late_is_run_again_on_the_same_state(backend):
    prompt = random_tokens(backend, 20)
    _, expected = decode(backend, prompt, prefilled(backend, prompt, 3, slots=SLOTS), 3, slots=SLOTS)
    pages = prefilled(backend, prompt, 3, slots=SLOTS)
    assert decode(backend, prompt, pages, 3, slots=SLOTS, masked=True)[0] == []
    assert torch.equal(decode(backend, prompt, pages, 3, slots=SLOTS)[1], expected)


@pytest.mark.slow
@pytest.mark.parametrize("accepted", [2, 3])
def test_a_mask_that_is_late_among_drafts_leaves_the_state_of_plain_decoding(backend, accepted, monkeypatch):
    """The pass ends before the draft whose mask is late. The next applies those before it, and is then given up."""
    monkeypatch.setattr("monolane.kernel.launch._MASK_PATIENCE_NS", 2 * 10**9)
    text = random.Random(0).sample(range(300), 50)
    prompt, answer = text + text[:20], text[20:]
    _, expected = decode(backend, prompt, prefilled(backend, prompt, 30, slots=SLOTS), 8, forced=answer, slots=SLOTS)

    pages, made, anything = prefilled(backend, prompt, 30, slots=SLOTS), [], mask_of(backend, range(320))
    run = backend.decode([new_job(backend, prompt, pages, 30, forced=answer, slots=SLOTS, masked=True, speculate=True)])
    while not run.over:
        if len(made) < 2 + accepted:
            run.send_mask(0, anything)
        made += run.read()[0]
    assert [token.accepted for token in made] == [False, False] + [True] * accepted
    _, logits = decode(backend, prompt + answer[: len(made)], pages, 1, slots=SLOTS)
    assert torch.equal(logits[0], expected[len(made)])


def copy_with_slips(prompt, runs):
    """The prompt again from its start, but after each run of so many tokens comes one that breaks the copy."""
    answer = []
    for number, length in enumerate(runs):
        answer += [*prompt[26 * number : 26 * number + length], 300 + number]
    return answer


@pytest.mark.parametrize("jobs", [1, 2])
def test_the_state_after_any_pattern_of_rejections_has_the_bits_of_plain_decoding(backend, jobs):
    """A copy is drafted from its 16th token on. The last one ends the launch in accepted drafts."""
    runs = [*range(16, 16 + 8 // jobs), 19]

    def answered(speculate):
        free, started = free_pages(backend), []
        for index in range(jobs):
            prompt, slots = random.Random(index).sample(range(300), 270 + index), (2 * index, 2 * index + 1)
            forced = copy_with_slips(prompt, runs)[:-1]
            pages = prefilled(backend, prompt, len(forced), free, slots)
            started.append(
                new_job(backend, prompt, pages, len(forced), forced=forced, slots=slots, speculate=speculate)
            )
        made = finish_all(backend.decode(started))
        (pool,) = backend.network.states
        states = [pool[:, job.slots[(len(job.tokens) + job.max_tokens - 1) % 2]].clone() for job in started]
        return made, [job.logits for job in started] + states

    (_, plain), (made, drafted) = answered(False), answered(True)
    assert all(map(torch.equal, drafted, plain))
    passes = "".join("+" if token.accepted else "|" if token.drafted else " " for token in made[0]).split("|")[1:]
    assert {each.count("+") for each in passes} == set(range(8 // jobs))
