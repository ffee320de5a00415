import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from monolane.jobs import JobError
from monolane.sampling import Sampling
from tests.backends.torch_rig import TOKENS, drain, forced_logits, job, load
from tests.support.checkpoints import reference_logits, write_checkpoint


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


def only(*tokens):
    return np.packbits(np.isin(np.arange(320), tokens), bitorder="little").view(np.int32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "mistral"])
def test_the_error_in_16_bits_is_within_the_bound(tmp_path, family, dtype):
    backend = load(write_checkpoint(tmp_path, family, dtype=dtype), "auto")
    exact, rounded = (reference_logits(tmp_path, TOKENS, each)[40:] for each in (torch.float32, dtype))
    assert backend.dtype == dtype
    assert (forced_logits(backend, 40) - exact).norm() < 1.5 * (rounded - exact).norm()


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("fault", ["zeroed keys", "wrong page", "wrong RoPE"])
def test_random_checkpoints_show_a_fault_in_attention(tmp_path, family, fault):
    backend = load(write_checkpoint(tmp_path, family))
    (pool,), (table,) = backend.network.pools.values(), backend.network.rope_tables.values()
    faults = {
        "zeroed keys": lambda: pool[:, :, :, :, 0].zero_(),
        "wrong page": lambda: pool[:, 7].copy_(pool[:, 7].flip(0)),
        "wrong RoPE": lambda: table.copy_(table.roll(1, 0)),
    }
    exact, rounded = (reference_logits(tmp_path, TOKENS, each)[70:] for each in (torch.float32, torch.bfloat16))
    assert (forced_logits(backend, 70, faults[fault]) - exact).norm() > 10 * (rounded - exact).norm()


def test_greedy_tokens_and_logprobs_are_those_of_transformers(folder):
    tokens = drain(load(folder).decode([job([5], 20, sampling=Sampling(logprobs=3))]))
    expected = reference_logits(folder, [5] + [token.id for token in tokens[:-1]], torch.float32).log_softmax(1)
    for token, row in zip(tokens, expected, strict=True):
        assert list(token.logprobs) == row.topk(3).indices.tolist()
        assert list(token.logprobs.values()) == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)
        assert token.id == row.argmax()


def test_a_run_cut_in_two_gives_the_same_tokens_penalties_included(folder):
    backend, answers = load(folder), []
    for penalty in (-2.0, 2.0):
        sampling = Sampling(frequency_penalty=penalty)
        whole = [token.id for token in drain(backend.decode([job([5], 30, sampling=sampling)]))]
        rest = drain(backend.decode([job([5, *whole[:12]], 18, prompt_tokens=1, sampling=sampling)]))
        assert [token.id for token in rest] == whole[12:]
        answers.append(whole)
    assert len(set(answers[0])) < 15 < len(set(answers[1]))


def test_a_masked_job_waits_for_each_mask_while_its_neighbour_goes_on(folder):
    run = load(folder).decode([job([5], 9, masked=True, pages=[[0]]), job([6], 9, pages=[[1]])])
    assert [len(tokens) for tokens in run.read()] == [0, 1]
    run.send_mask(0, only(319))
    assert run.read()[0][0].id == 319
    assert run.read()[0] == []


def test_a_job_error_comes_after_the_tokens_before_it(folder):
    run = load(folder).decode([job([6], 9, pages=[[1]]), job([5], 9, masked=True, pages=[[0]])])
    run.send_mask(1, only())
    assert [len(tokens) for tokens in run.read()] == [1, 0]
    assert not run.over
    with pytest.raises(JobError, match="no token") as failure:
        run.read()
    assert (failure.value.job, run.over) == (1, True)


@pytest.mark.parametrize("forced", [(), (1, 2)])
def test_activations_beyond_float16_run_in_bfloat16_and_are_an_error_in_float16(tmp_path, forced):
    tensors = load_file(write_checkpoint(tmp_path) / "model.safetensors")
    for name in ("gate", "up"):
        tensors[f"model.layers.0.mlp.{name}_proj.weight"] = tensors[f"model.layers.0.mlp.{name}_proj.weight"] * 1000
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
    assert len(drain(load(tmp_path, "auto").decode([job([5], 2, forced=forced)]))) == 2
    with pytest.raises(JobError, match="NaN"):
        drain(load(tmp_path, "float16").decode([job([5], 2, forced=forced)]))


def test_smollm2_gives_the_logits_of_transformers(smollm2):
    expected = reference_logits(smollm2, TOKENS, torch.float32)[97:]
    torch.testing.assert_close(forced_logits(load(smollm2, max_model_len=256), 97), expected, atol=2e-3, rtol=0)
