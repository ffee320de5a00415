"""Which replica a request goes to, without Ray."""

import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monolane.replicas.affinity import BUSY_REQUESTS, Affinity, fingerprints
from tests.support.serving import CHAT, COMPLETIONS, MESSAGES, RESPONSES

IDLE = {"a": 0, "b": 0}


def place(affinity, route, body, loads=IDLE):
    prints = fingerprints(route, json.dumps(body).encode())
    best = affinity.rank(prints, loads)[0]
    affinity.remember(prints, best)
    return best


def chat(*texts):
    """With an opening that all conversations share, as an agent's is."""
    opening = [{"role": "system", "content": "Be an agent."}, {"role": "user", "content": "The repository is /src."}]
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return {"messages": opening + turns}


def test_new_conversations_with_one_opening_take_turns_and_then_stay():
    affinity = Affinity()
    homes = [place(affinity, CHAT, chat(f"Task {number}")) for number in range(16)]
    assert Counter(homes) == {"a": 8, "b": 8}
    for number in (3, 3, 0, 8, 15, 2):
        assert place(affinity, CHAT, chat(f"Task {number}", "Done.", "More")) == homes[number]


def test_probes_between_conversations_do_not_use_up_a_replicas_turn():
    affinity, homes = Affinity(), []
    for number in range(4):
        homes.append(place(affinity, CHAT, chat(f"Task {number}")))
        place(affinity, "/health", {})
    assert Counter(homes) == {"a": 2, "b": 2}


def test_a_new_conversation_goes_to_the_least_busy_replica():
    assert {place(Affinity(), CHAT, chat("Task"), {"a": 2, "b": 1, "c": 3})} == {"b"}


MARKED = {"type": "text", "text": "Task", "cache_control": {"type": "ephemeral"}}
CALL = {"type": "function_call", "call_id": "1", "name": "ls", "arguments": "{}"}
TASK = {"role": "user", "content": "Task"}


@pytest.mark.parametrize(
    ("route", "first", "second"),
    [
        (
            MESSAGES,
            {"system": "Request 1", "messages": [{"role": "user", "content": [MARKED]}]},
            {"system": "Request 2", "messages": [TASK, {"role": "assistant", "content": "Done."}, TASK]},
        ),
        (RESPONSES, {"input": "Task"}, {"input": [TASK, {"type": "reasoning"}, CALL]}),
        (CHAT, chat("Task", "Done.", "A typo"), chat("Task", "Done.", "Edited")),
        (CHAT, chat("Half an emoji \ud83d"), chat("Half an emoji \ud83d", "Done.", "More")),
        (COMPLETIONS, {"prompt": "x = 1\n" * 500}, {"prompt": "x = 1\n" * 500 + "y ="}),
    ],
    ids=["a moved cache mark", "a string and then items", "an edit", "a lone surrogate", "a growing file"],
)
def test_a_conversation_is_known_however_its_client_rewrites_it(route, first, second):
    affinity = Affinity()
    assert place(affinity, route, first, {"a": 0, "b": 1}) == place(affinity, route, second, {"a": 1, "b": 0}) == "a"


def test_a_conversation_leaves_only_an_overloaded_replica_and_then_stays_at_its_new_one():
    affinity, texts = Affinity(), ["Task"]
    for loads, expected in [
        ({"a": 0, "b": 1}, "a"),
        ({"a": BUSY_REQUESTS - 1, "b": 0}, "a"),
        ({"a": 40, "b": 35}, "a"),
        ({"a": BUSY_REQUESTS, "b": 0}, "b"),
        ({"a": 0, "b": 1}, "b"),
        ({"a": 5, "c": 6}, "a"),  # b has died, and a still has the beginning
    ]:
        assert place(affinity, CHAT, chat(*texts), loads) == expected
        texts += ["Done.", "More"]


def test_the_oldest_conversations_are_forgotten(monkeypatch):
    monkeypatch.setattr("monolane.replicas.affinity._MAX_REMEMBERED", 4)
    affinity = Affinity()
    for number in range(5):
        place(affinity, CHAT, chat(f"Task {number}"), {"a": 0, "b": 1})
    assert [place(affinity, CHAT, chat(f"Task {number}"), {"a": 1, "b": 0}) for number in (4, 0)] == ["a", "b"]


@pytest.mark.parametrize(
    "body",
    [b"", b"\xff{", b"[]", b"[" * 100_000, b'{"messages":[{"role":"user"}' + b",[]" * 5_000_000 + b"]}"],
    ids=len,
)
def test_a_body_that_is_broken_or_costly_to_parse_goes_to_any_replica(body):
    assert fingerprints(CHAT, body) == []


KEYS = st.sampled_from(["role", "type", "content", "text", "function", "output"])
VALUES = st.recursive(
    st.none() | st.integers() | st.sampled_from(["user", "assistant", "reasoning"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(st.lists(VALUES, max_size=4), st.lists(VALUES, max_size=3))
def test_whatever_a_history_holds_its_fingerprints_begin_those_of_the_next_turn(history, more):
    before, after = (
        fingerprints(CHAT, json.dumps({"messages": messages}).encode())
        for messages in (history, [*history, {"role": "assistant"}, *more])
    )
    assert after[: len(before)] == before != []
