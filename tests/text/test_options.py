import codecs

import pytest

from monolane import MonolaneError
from monolane.llm.prompts import Prompts
from monolane.llm.request import Chat
from monolane.text.answer import Answer
from monolane.text.options import TextOptions
from monolane.text.parser import TagParser
from monolane.text.tokenizer import Tokenizer

SOURCE = "{% for message in messages %}\n{{ greeting }} {{ message.content }} é\n{% endfor %}"


def prompt_of(tokenizer, options, **kwargs):
    chat = Chat(messages=[{"role": "user", "content": "you"}], template_kwargs=kwargs)
    return tokenizer.decode(Prompts(tokenizer, 1000, options).build(chat).ids)


def test_a_template_is_given_as_text_or_as_a_file_that_windows_saved(smollm2, tmp_path):
    path = tmp_path / "chat.jinja"
    path.write_bytes(codecs.BOM_UTF8 + SOURCE.replace("\n", "\r\n").encode())
    for given in (SOURCE, str(path)):
        options = TextOptions(chat_template=given, default_template_kwargs={"greeting": "Hello"})
        tokenizer = Tokenizer.open(smollm2, options)
        assert prompt_of(tokenizer, options) == "Hello you é\n"
        assert prompt_of(tokenizer, options, greeting="Bye") == "Bye you é\n"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "cannot read .*chat.jinja"),
        (SOURCE.encode("utf-16"), "not UTF-8"),
        (b"", "not a Jinja"),
        (b'{\n  "chat_template": "{{ messages }}"\n}', "not a Jinja"),
        (b"version https://git-lfs.github.com/spec/v1", "LFS"),
    ],
)
def test_a_file_that_is_no_template_is_refused_with_the_cause(tmp_path, data, cause):
    if data is not None:
        (tmp_path / "chat.jinja").write_bytes(data)
    with pytest.raises(MonolaneError, match=cause):
        TextOptions(chat_template=tmp_path / "chat.jinja").template_source()


def test_options_that_would_fail_every_request_fail_at_the_start(smollm2, qwen, tmp_path):
    with pytest.raises(MonolaneError, match="fails at line 2"):
        Tokenizer.open(smollm2, TextOptions(chat_template="{{ a }}\n{% if %}"))
    with pytest.raises(MonolaneError, match="no tokenizer files"):
        Tokenizer.open(tmp_path, TextOptions(chat_template=SOURCE))
    with pytest.raises(MonolaneError, match="cannot set tokenize"):
        Prompts(qwen, 1000, TextOptions(default_template_kwargs={"tokenize": True}))


@pytest.mark.parametrize("skip", [True, False])
def test_special_tokens_are_kept_on_request_as_transformers_keeps_them(qwen, skip):
    ids = qwen.encode("a<|fim_pad|> é<|im_start|>")
    answer = Answer(qwen, TagParser(qwen.controls.ids), skip_special_tokens=skip)
    for token_id in ids:
        answer.feed(token_id)
    answer.finish(by_model=True)
    assert "".join(part.text for part in answer.take()) == qwen.pretrained.decode(ids, skip_special_tokens=skip)
