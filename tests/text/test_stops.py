import random

from monolane.text.answer import Answer
from monolane.text.finder import Tag
from monolane.text.parser import TagParser
from monolane.text.stops import Stops


def test_a_false_start_is_held_and_then_released():
    stops = Stops(["\nResult:"])
    sent = ["".join(stops.feed(piece)) for piece in ("a\n", "Res", "t", "\nResult", ": b")]
    assert (sent, stops.found, stops.flush()) == (["a", "", "\nRest", "", ""], "\nResult:", ())


def test_a_held_tag_is_still_a_tag_when_released():
    stops = Stops([">x"])
    assert not stops.feed(Tag("</think>"))
    assert [(piece, type(piece)) for piece in stops.feed("y")] == [("</think>", Tag), ("y", str)]


def test_the_cut_is_where_a_search_of_the_whole_text_puts_it():
    rng = random.Random(0)

    def word(longest):
        return "".join(rng.choices("ab]^", k=rng.randint(1, longest)))

    for _ in range(3000):
        strings, stops = (strings := [word(5), word(5)]), Stops(strings)
        seen = sent = ""
        while len(seen) < 20 and not any(string in seen for string in strings):
            assert stops.found is None
            seen += (piece := word(3))
            sent += "".join(stops.feed(piece))
        cut = min((seen.index(string) for string in strings if string in seen), default=len(seen))
        assert sent + "".join(stops.flush()) == seen[:cut]
        assert (stops.found is not None) == (cut < len(seen))


def test_a_stop_string_counts_only_after_the_least_number_of_tokens(qwen):
    ids = qwen.encode(" a a a<|fim_pad|> a a")

    def ended(stop, min_tokens):
        answer = Answer(qwen, TagParser({}), [stop], min_tokens=min_tokens)
        count = next((count for count, token_id in enumerate(ids, 1) if answer.feed(token_id)), None)
        answer.finish(by_model=False)
        return count, "".join(part.text for part in answer.take())

    assert [ended("a a", least) for least in (1, 2, 6)] == [(2, " "), (3, " a "), (None, " a" * 5)]
    assert [ended("<|fim_pad|>", least)[0] for least in (3, 4)] == [4, None]
