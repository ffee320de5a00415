import json
import logging
import random

import pytest
import tokenizers
from tokenizers import decoders, pre_tokenizers

from monolane import MonolaneError
from monolane.text.tokenizer import Detokenizer, Tokenizer

TEXT = "naïve 日本語 🙂 \t\r\n  x\x00\x7f\xad"


def streamed(tokenizer, ids):
    decoder = Detokenizer(tokenizer)
    return [*map(decoder.feed, ids), decoder.flush()]


def test_every_byte_level_token_decodes_as_in_transformers(qwen):
    ids = [[token_id] for token_id in range(len(qwen))]
    assert [qwen.decode(one) for one in ids] == qwen.backend.decode_batch(ids, skip_special_tokens=False)


def test_characters_split_over_tokens_stream_whole(qwen, sentencepiece):
    assert "".join(streamed(qwen, qwen.encode(TEXT[:-3]))) == TEXT[:-3]
    assert "".join(streamed(sentencepiece, sentencepiece.encode(TEXT)[1:])) == " " + TEXT


def test_the_first_space_of_an_answer_is_kept(sentencepiece):
    prompt, whole = sentencepiece.encode("def f():\n"), sentencepiece.encode("def f():\n    return 1")
    assert whole[: len(prompt)] == prompt
    answer = whole[len(prompt) :]
    assert "".join(streamed(sentencepiece, answer)) == sentencepiece.decode(answer) == "    return 1"


def test_a_stray_lead_byte_gives_a_replacement_character(sentencepiece):
    byte_ids = [sentencepiece.backend.token_to_id(f"<0x{byte:02X}>") for byte in (*"日".encode(), 0xE6)]
    assert "".join(streamed(sentencepiece, byte_ids + sentencepiece.encode("word")[1:])) == "日\ufffd word"
    assert streamed(sentencepiece, byte_ids) == ["", "", "日", "", "\ufffd"]


def test_any_ids_stream_to_what_transformers_decodes_at_once(qwen):
    rng = random.Random(0)
    for _ in range(300):
        ids = [rng.randrange(17, 260) for _ in range(8)]  # single bytes, many of them invalid where they fall
        assert "".join(streamed(qwen, ids)) == qwen.pretrained.decode(ids)


def test_ids_beyond_the_tokenizer_decode_to_nothing(qwen):
    assert qwen.decode([len(qwen), *qwen.encode("a"), len(qwen) + 50]) == "a"


def test_a_raw_prompt_has_one_bos_whether_or_not_it_spells_it(sentencepiece, qwen):
    assert sentencepiece.encode("hello") == sentencepiece.pretrained.encode("hello")
    assert [sentencepiece.encode(text).count(1) for text in ("hello", "<s>hello")] == [1, 1]
    assert qwen.encode("hello") == qwen.pretrained.encode("hello")


def test_half_a_surrogate_pair_is_replaced(qwen):
    assert qwen.decode(qwen.encode("cut \ud83d")) == "cut \ufffd"


def test_no_tokenizer_files_give_none_and_broken_ones_an_error(tmp_path):
    assert Tokenizer.open(tmp_path) is None
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(MonolaneError, match="tokenizer"):
        Tokenizer.open(tmp_path)


@pytest.mark.parametrize(
    ("config", "control", "words"),
    [
        ({"model_type": "mistral", "transformers_version": "4.43.0"}, "<SPECIAL_999>", ["camel", "Case", "1", "2"]),
        ({"model_type": "mistral", "transformers_version": "4.43.0"}, "<|eot_id|>", ["camelCase", "12"]),
        ({"model_type": "llama"}, "<|eot_id|>", ["camelCase", "12"]),
    ],
)
def test_only_mistrals_own_vocabulary_gets_its_word_rule_and_none_a_warning(tmp_path, caplog, config, control, words):
    vocabulary = {str(token_id): token_id for token_id in range(100_001)}  # transformers suspects only large ones
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    split = pre_tokenizers.Split(tokenizers.Regex(r"\p{L}+|\p{N}{1,3}"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([control])
    backend.save(str(tmp_path / "tokenizer.json"), pretty=False)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    (tmp_path / "config.json").write_text(json.dumps(config))
    logging.getLogger("transformers").addHandler(caplog.handler)
    try:
        tokenizer = Tokenizer.open(tmp_path)
    finally:
        logging.getLogger("transformers").removeHandler(caplog.handler)
    assert [word for word, _ in tokenizer.backend.pre_tokenizer.pre_tokenize_str("camelCase12")] == words
    assert not caplog.text


@pytest.mark.parametrize("label", ["LlamaTokenizerFast", "Qwen2Tokenizer", "GPT2Tokenizer"])
@pytest.mark.parametrize("model_type", ["llama", "qwen2"])
@pytest.mark.parametrize("byte_level", [True, False])
def test_a_vocabulary_is_read_by_its_own_rules_whatever_its_label(tmp_path, model_type, label, byte_level):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(False) if byte_level else pre_tokenizers.Metaspace()
    backend.decoder = decoders.ByteLevel() if byte_level else decoders.Metaspace()
    text = "def f(x):\n    return x + 2024, 2024"
    backend.train_from_iterator([text], tokenizers.trainers.BpeTrainer(vocab_size=40, show_progress=False))
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": label}))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    tokenizer = Tokenizer.open(tmp_path)
    assert tokenizer.encode(text) == backend.encode(text).ids
    assert tokenizer.decode(tokenizer.encode(text)).lstrip() == text
