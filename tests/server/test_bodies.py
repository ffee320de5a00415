"""The reader of bodies, against Python's own JSON parser, and on bodies that are made to be costly."""

import json
import os
import tracemalloc
from contextlib import suppress
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from monolane.errors import RequestError
from monolane.server.dialects import body, chat, messages
from monolane.server.dialects.body import read_fields, validated
from monolane.server.options import MAX_BODY_VALUES

# For a longer run: MONOLANE_FUZZ_EXAMPLES=20000 pytest tests/server/test_bodies.py
seeded = settings(
    max_examples=int(os.environ.get("MONOLANE_FUZZ_EXAMPLES", 60)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

IN_STRINGS = [r"\\", r"\"", r"\n", r"\ud83d", r"\uDBFF", r"\ude00", r"\uDC00", r"\ud7ff", r"\u005c", "ud83d", *"é[{,_"]
strings = st.lists(st.sampled_from(IN_STRINGS), max_size=8).map(lambda parts: '"' + "".join(parts) + '"')


def objects_of(values):
    """Their keys differ, so that no value hides another."""
    pairs = st.lists(st.tuples(strings, values), max_size=4)
    return pairs.map(lambda pairs: "{" + ",".join(f'"{n}{key[1:]}:{v}' for n, (key, v) in enumerate(pairs)) + "}")


values = st.recursive(
    strings | st.sampled_from(["0", "-1.5e3", "true", "null", "[]", "{}"]),
    lambda values: objects_of(values) | st.lists(values, max_size=4).map(lambda items: f"[{', '.join(items)}]"),
    max_leaves=10,
)
bodies = objects_of(values).map(str.encode)


def as_python_reads(data):
    """UTF-16's decoder replaces each half of a pair that stands alone."""
    text = json.dumps(json.loads(data.decode()), ensure_ascii=False)
    return json.loads(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))


def count_values(value):
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return sum(1 + count_values(child) for child in children)


@seeded
@given(bodies, st.integers(0, 12), st.integers(1, 9))
def test_a_body_reads_as_in_python_if_and_only_if_it_is_within_the_limit(data, limit, slice_bytes):
    expected = as_python_reads(data)
    with patch.multiple(body, MAX_BODY_VALUES=limit, _SLICE_BYTES=slice_bytes):
        if count_values(expected) <= limit:
            assert read_fields(data) == expected
        else:
            with pytest.raises(RequestError, match=f"limit of {limit} JSON values"):
                read_fields(data)


@seeded
@given(bodies, st.integers(0, 200), st.integers(0, 3), st.sampled_from([b"", b"\\", b'"', b"\xff", b"\\ud8", b"\0"]))
def test_a_damaged_body_is_refused_if_and_only_if_python_refuses_it(data, place, cut, junk):
    place %= len(data)
    data = data[:place] + junk + data[place + cut :]
    try:
        expected = as_python_reads(data)
    except ValueError:
        expected = None
    if isinstance(expected, dict):
        assert read_fields(data) == expected
    else:
        with pytest.raises(RequestError, match="JSON"):
            read_fields(data)


def peak_bytes(work):
    tracemalloc.start()
    try:
        with suppress(RequestError):
            work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_backslashes_beside_half_a_surrogate_take_memory_in_proportion():
    data = b'{"a": "' + b"\\\\" * 500_000 + b'\\ud83d"}'
    assert read_fields(data) == {"a": "\\" * 500_000 + "\ufffd"}
    assert peak_bytes(lambda: read_fields(data)) < 5 * len(data)


@pytest.mark.parametrize("field", ["a", "prompt"])
@pytest.mark.parametrize("item", [b"[],", b"{},", b'"ab",'])
def test_millions_of_values_are_refused_before_any_is_built(field, item):
    data = b'{"%s": [%s0]}' % (field.encode(), item * 1_000_000)
    with patch.object(body, "from_json") as parser, pytest.raises(RequestError, match=f"limit of {MAX_BODY_VALUES}"):
        read_fields(data)
    parser.assert_not_called()


def test_brackets_and_quotes_within_text_are_no_values():
    code = 'f(["a", {"b": []}])\\' * MAX_BODY_VALUES
    assert read_fields(json.dumps({"a": code}).encode()) == {"a": code}


@pytest.mark.parametrize(
    ("dialect", "fields", "first"),
    [
        (messages, {"messages": [{}] * 20_000}, "messages.0.role"),
        (chat, {"messages": [], "logit_bias": {f"z{n}": "" for n in range(20_000)}}, "logit_bias.z0"),
    ],
)
def test_checking_stops_at_the_first_of_many_faults(dialect, fields, first):
    with pytest.raises(RequestError, match=f"^{first}"):
        validated(dialect.Request, fields)
    assert peak_bytes(lambda: validated(dialect.Request, fields)) < 1 << 20


def test_an_error_does_not_repeat_a_huge_name():
    with pytest.raises(RequestError) as refusal:
        validated(chat.Request, {"messages": [], "logit_bias": {"z" * 100_000: 1}})
    assert len(str(refusal.value)) < 300
