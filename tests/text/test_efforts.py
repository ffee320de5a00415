import pytest

from monolane.errors import RequestError
from monolane.text.efforts import EFFORTS
from monolane.text.parser import Thinking
from monolane.text.template import ChatTemplate

ASK = [{"role": "user", "content": "Go."}]


@pytest.fixture
def same(with_template):
    """Whether our prompt for `sent` is transformers' for `meant`."""

    def compare(name, sent, meant):
        template, reference = with_template(name)
        expected = reference.apply_chat_template(ASK, add_generation_prompt=True, tokenize=False, **meant)
        return template.render(ASK, (), sent)[0] == expected

    return compare


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("qwen3_8", "low low medium xhigh xhigh xhigh"),  # refuses other words
        ("glm5_3", "low low high high max max"),  # takes other words for its highest
        ("mistral_medium_3_5", "none high high high high high"),
        ("mistral_large_4", "low low medium high high high"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(same, name, nearest):
    for sent, meant in zip(EFFORTS[1:], nearest.split(), strict=True):
        assert same(name, {"reasoning_effort": sent}, {"reasoning_effort": meant}), sent
        assert same(name, {"reasoning_effort": sent.title(), "enable_thinking": True}, {"reasoning_effort": meant})


@pytest.mark.parametrize(
    ("name", "sent", "meant"),
    [
        ("qwen3_8", {"reasoning_effort": "none"}, {"enable_thinking": False}),
        ("qwen3_8", {"reasoning_effort": "high", "enable_thinking": False}, {"enable_thinking": False}),
        ("qwen3_8", {"reasoning_effort": "none", "enable_thinking": True}, {}),
        ("qwen3_8", {"reasoning_effort": None, "enable_thinking": None}, {}),
        ("qwen3", {"thinking": False}, {"enable_thinking": False}),
        ("qwen3", {"enable_thinking": "false"}, {"enable_thinking": False}),
        ("qwen3", {"reasoning_effort": "utmost"}, {}),
        ("qwen3_5_nothink", {"reasoning_effort": "low"}, {"enable_thinking": True}),
        ("qwen3_5_nothink", {}, {}),
        ("deepseekv3_v5", {"enable_thinking": True}, {"thinking": True}),
        ("glm5_3", {"enable_thinking": False}, {"reasoning_effort": "low"}),
        ("mistral_medium_3_5", {"enable_thinking": True}, {"reasoning_effort": "high"}),
        ("mistral_medium_3_5", {"enable_thinking": False, "reasoning_effort": "high"}, {"reasoning_effort": "none"}),
    ],
)
def test_a_thinking_switch_takes_the_form_that_the_template_knows(same, name, sent, meant):
    assert same(name, sent, meant)


def test_a_word_of_no_api_is_left_to_the_template(with_template):
    with pytest.raises(RequestError, match="Unexpected reasoning effort utmost"):
        with_template("qwen3_8")[0].render(ASK, (), {"reasoning_effort": "utmost"})


@pytest.mark.parametrize(
    ("defaults", "sent", "expected"),
    [
        ({"enable_thinking": False}, {}, Thinking.OVER),
        ({"enable_thinking": False}, {"reasoning_effort": "low"}, Thinking.OPEN),
        ({"reasoning_effort": "none"}, {"enable_thinking": True}, Thinking.OPEN),
        ({"enable_thinking": True}, {"reasoning_effort": "none"}, Thinking.OVER),
    ],
)
def test_a_request_wins_over_the_defaults_in_whatever_words(with_source, defaults, sent, expected):
    assert ChatTemplate(with_source("qwen3_8"), defaults).render(ASK, (), sent)[1] is expected
