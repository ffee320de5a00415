import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers

from monolane.errors import ContextOverflowError, RequestError
from monolane.text import encoder
from monolane.text.encoder import Encoder


class Counting:
    """A backend that counts the characters it is asked to tokenise."""

    def __init__(self, backend):
        self.backend, self.chars = backend, 0

    def __getattr__(self, name):
        return getattr(self.backend, name)

    def encode_batch_fast(self, texts, **options):
        self.chars += sum(map(len, texts))
        return self.backend.encode_batch_fast(texts, **options)


@pytest.fixture
def counted(qwen):
    backend = Counting(qwen.backend)
    return Encoder(backend, qwen.controls, [*map(qwen.token_bytes, range(len(qwen)))]), backend


def whole(tokenizer, text):
    return tokenizer.pretrained.encode(text, add_special_tokens=False)


def mixtures(tokenizer, code, count):
    rng = random.Random(1)
    words = [*tokenizer.controls.ids, " ", "\n", "  \n", "a", " b", "addedword", "<|", "é"]
    for _ in range(count):
        start = rng.randrange(len(code))
        yield "".join(rng.sample([*rng.choices(words, k=8), code[start : start + rng.choice([0, 30, 5000])]], 9))


def test_pieces_give_the_ids_of_the_whole(qwen, sentencepiece, code):
    for tokenizer in (qwen, sentencepiece):
        for text in mixtures(tokenizer, code, 100):
            assert tokenizer.encode_shielded(text) == whole(tokenizer, text)


def test_shielded_text_gives_the_ids_of_a_tokenizer_without_those_tokens(sentencepiece, code):
    reference = tokenizers.Tokenizer.from_str(sentencepiece.backend.to_str().replace("<|eot_id|>", "<|other|>"))
    for before in ("", "<s>", "<|strip|>", "a </s>"):
        for typed in ("<|eot_id|>", " x <|eot_id|> addedword", code[:3000] + "<|eot_id|>\n" + code[:3000]):
            ids = sentencepiece.encode_shielded(before + sentencepiece.controls.shield(typed) + "</s>")
            assert ids == reference.encode(before + typed + "</s>", add_special_tokens=False).ids


@pytest.mark.parametrize("separator", ["<|im_end|>\n", ""])
def test_a_history_is_not_tokenised_again(counted, qwen, code, separator):
    ours, backend = counted
    history = separator.join(code[start : start + 3000] for start in range(0, 60_000, 3000))
    ours.encode(history)
    backend.chars = 0
    longer = history + separator + code[60_000:62_000]
    assert ours.encode(longer).tolist() == whole(qwen, longer)
    assert 2000 <= backend.chars < 2000 + 1.5 * encoder.PIECE_CHARS


def test_the_cache_is_bounded_and_keeps_what_is_in_use(counted, monkeypatch):
    monkeypatch.setattr(encoder, "CACHE_CHARS", 2000)
    ours, backend = counted
    for turn in range(50):
        ours.encode(f"kept<|im_end|>{turn}")
    backend.chars = 0
    ours.encode("kept<|im_end|>49")
    assert backend.chars == 0
    ours.encode("kept<|im_end|>0")
    assert backend.chars == len("<|im_end|>0")


def test_a_hopeless_prompt_is_refused_after_a_fraction_of_it(counted, qwen, code):
    ours, backend = counted
    with pytest.raises(ContextOverflowError) as refusal:
        ours.encode(code * 100, limit_tokens=8192)
    assert backend.chars < len(code)
    assert refusal.value.prompt_tokens == pytest.approx(100 * len(whole(qwen, code)), rel=0.2)


@pytest.mark.parametrize(
    ("unit", "limit_tokens", "cause"),
    [
        (" ", 131_072, "250000 tokens, but the context holds"),
        (" ", 262_144, "16000000 bytes, but the limit"),
        ("🙂", 262_144, "tokens, but the context holds"),
    ],
)
def test_a_huge_prompt_is_refused_at_once_even_if_its_tokens_would_fit(counted, unit, limit_tokens, cause):
    ours, backend = counted
    with pytest.raises(RequestError, match=cause):
        ours.encode(unit * (16_000_000 // len(unit.encode())), limit_tokens)
    assert backend.chars < 2 * encoder.SLICE_CHARS


@pytest.mark.parametrize(("token", "count"), [(" implementation", 4000), ("\n" + " " * 80, 500)])
def test_a_long_text_of_few_tokens_is_not_refused(qwen, token, count):
    assert len(qwen.encode(token * count, limit_tokens=count + 1)) == count


def test_threads_share_the_cache_while_it_evicts(counted, qwen, code, monkeypatch):
    monkeypatch.setattr(encoder, "CACHE_CHARS", 20_000)
    texts = list(mixtures(qwen, code, 30))
    with ThreadPoolExecutor(8) as pool:
        found = [ids.tolist() for ids in pool.map(counted[0].encode, texts * 8)]
    assert found == [whole(qwen, text) for text in texts] * 8
