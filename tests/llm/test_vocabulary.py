"""Which ids can be sampled when the model's head is wider than its tokenizer."""

import json

import pytest
import tokenizers

from monolane import LLM, SamplingParams
from tests.support.checkpoints import write_checkpoint

HEAD = 64
WORDS = 8
HOT = SamplingParams(temperature=1000, seed=0, max_tokens=120, ignore_eos=True)


@pytest.fixture
def folder(tmp_path):
    write_checkpoint(tmp_path, vocab_size=HEAD, num_hidden_layers=1, bos_token_id=None, eos_token_id=None)
    model = tokenizers.models.BPE({letter: i for i, letter in enumerate("abcdefgh")}, [])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return tmp_path


def generate(folder, params):
    with LLM(folder, backend="torch", dtype="float32") as llm:
        return llm.generate("a", params)


def test_every_id_of_the_tokenizer_is_sampled_and_none_past_it(folder):
    assert set(generate(folder, HOT).token_ids) == set(range(WORDS))


def test_tokens_that_only_the_tokenizers_config_adds_are_sampled_too(folder):
    added = {str(WORDS + i): {"content": tag, "special": False} for i, tag in enumerate(["<think>", "</think>"])}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    assert set(generate(folder, HOT).token_ids) == set(range(WORDS + 2))


def test_a_token_after_a_gap_in_the_ids_is_sampled(folder):
    stored = json.loads((folder / "tokenizer.json").read_text())
    stored["model"]["vocab"]["z"] = 20
    (folder / "tokenizer.json").write_text(json.dumps(stored))
    assert generate(folder, SamplingParams(temperature=0, logit_bias={20: 100}, max_tokens=1)).text == "z"


def test_an_eos_that_the_tokenizer_lacks_still_ends_an_answer(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": 30}')
    out = generate(folder, SamplingParams(temperature=0, logit_bias={30: 100}, max_tokens=3))
    assert (out.token_ids, out.finish_reason) == ([30], "stop")
