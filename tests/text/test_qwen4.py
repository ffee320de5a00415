"""A checkpoint in Qwen4's layout, whose usable tokenizer files are in a folder of their own. They are stand-ins."""

import re

import pytest
from huggingface_hub.utils import filter_repo_objects

from monolane.checkpoint.tokenizer_files import TOKENIZER_FILES
from monolane.text.parser import Thinking
from monolane.text.tokenizer import Tokenizer
from tests.support.families import QWEN4_TEMPLATE, write_family

ASKED = [{"role": "user", "content": "Go."}]


@pytest.mark.parametrize(
    ("sent", "effort"),
    [
        ({}, "high"),
        *(({"reasoning_effort": word}, "off") for word in ("none", "off", "Off")),
        ({"thinking": False}, "off"),
        ({"enable_thinking": False, "reasoning_effort": "high"}, "off"),
        ({"enable_thinking": True, "reasoning_effort": "off"}, "high"),
        ({"reasoning_effort": "minimal"}, "low"),
        ({"reasoning_effort": "medium"}, "high"),
        ({"reasoning_effort": "max"}, "xhigh"),
    ],
)
def test_every_apis_effort_is_one_that_the_template_takes(family, sent, effort):
    prompt, thinking = family("qwen4")[1].render(ASKED, (), sent)
    assert re.search(r"effort is set to (\w+)", prompt)[1] == effort
    assert thinking is (Thinking.OVER if effort == "off" else Thinking.OPEN)


def test_reasoning_that_a_client_left_in_an_answer_is_found_though_its_tags_are_special(family):
    def replayed(**answer):
        return family("qwen4")[1].render([*ASKED, {"role": "assistant", **answer}, *ASKED])[0]

    assert replayed(content="<think>Hm.</think>Yes.") == replayed(content="Yes.", reasoning="Hm.")


def test_files_at_the_top_win_each_for_itself(tmp_path, smollm2, tagless):
    write_family(tmp_path, smollm2, "qwen4")
    (tmp_path / "tokenizer.json").symlink_to(smollm2 / "tokenizer.json")
    (tmp_path / "tokenizer-compat/chat_template.jinja").write_text(QWEN4_TEMPLATE, encoding="utf-8-sig")
    tokenizer = Tokenizer.open(tmp_path)
    assert (len(tokenizer), tokenizer.pretrained.chat_template) == (len(tagless), QWEN4_TEMPLATE)
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    assert Tokenizer.open(tmp_path).pretrained.chat_template == "{{ messages }}"


@pytest.mark.parametrize("name", ["qwen4", "kimi", "deepseek_v4", "tekken_v13"])
def test_a_download_brings_all_that_a_familys_tokenizer_needs(tmp_path, smollm2, family, name):
    write_family(tmp_path, smollm2, name)
    files = [str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()]
    for left_behind in set(files) - set(filter_repo_objects(files, allow_patterns=list(TOKENIZER_FILES))):
        (tmp_path / left_behind).unlink()
    downloaded, whole = Tokenizer.open(tmp_path), family(name)[0]
    assert (len(downloaded), downloaded.pretrained.chat_template) == (len(whole), whole.pretrained.chat_template)
