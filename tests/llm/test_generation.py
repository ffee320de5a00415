"""Updates are handed over directly here, so that their grouping and their times are exact."""

import dataclasses
import threading
import time
from types import SimpleNamespace

import pytest
import torch

from monolane import MonolaneError, SamplingParams
from monolane.engine import Update
from monolane.jobs import Token
from monolane.llm.events import Started, Text, Tokens
from monolane.llm.output import output_of
from monolane.llm.pipeline import Pipeline
from monolane.llm.request import Completion, Turn


class ManualEngine:
    def __init__(self, real):
        info = dataclasses.replace(real.info, bandwidth_bytes_per_s=1e10)
        self.backend = SimpleNamespace(info=info, dtype=torch.bfloat16)
        self.pipeline = Pipeline(real.checkpoint, real.model, self, real.tokenizer)
        self.cancelled = False
        self.wakes = 0

    def start(self, **params):
        return self.pipeline.start(Turn(input=Completion(prompt=[5] * 10), params=SamplingParams(**params)), self.wake)

    def submit(self, request, on_update):
        self.on_update = on_update
        return self

    def send(self, text="", time_s=0.0, **more):
        tokens = [Token(i, {i: -1.0}) for i in self.pipeline.tokenizer.encode(text)]
        self.on_update(Update(tokens=tokens, time_s=time_s, **more))

    def wake(self):
        self.wakes += 1

    def cancel(self):
        self.cancelled = True


@pytest.fixture
def engine(scripted_llm):
    return ManualEngine(scripted_llm._pipeline)


def test_a_burst_is_cut_at_its_earlier_stop_with_its_ids_and_logprobs(engine):
    generation = engine.start(stop=["six", "two"])
    engine.send("one two three four five six seven eight")
    engine.send(" nine")
    events = generation.poll()
    out = output_of(events)
    assert (out.text, out.token_ids) == ("one ", engine.pipeline.tokenizer.encode("one two"))
    assert (len(out.logprobs), out.stats.generated_tokens, events[-1].stop_string) == (2, 2, "two")
    assert engine.cancelled
    assert generation.poll() == []


def test_stats_come_from_the_times_of_the_updates(engine):
    generation, now_s = engine.start(), time.perf_counter()
    engine.send("one", now_s + 1, cached_tokens=8)
    engine.send(" two three", now_s + 1.001)
    engine.send(" four five", now_s + 1.002, finish="length")
    stats = generation.poll()[-1].stats
    assert (stats.prompt_tokens, stats.cached_tokens, stats.generated_tokens) == (10, 8, 5)
    assert 1000 <= stats.ttft_ms < 1500
    assert stats.decode_tokens_per_s == pytest.approx(2000, rel=1e-3)
    assert stats.bytes_per_token == engine.pipeline.model.bytes_per_token(torch.bfloat16, 12)
    assert stats.mbu == pytest.approx(stats.bytes_per_token * 2000 / 1e10, rel=1e-3)


def send_pass(engine, text, drafted, time_s, **more):
    ids = engine.pipeline.tokenizer.encode(text)
    tokens = [Token(i, drafted=0 if n else drafted, accepted=n > 0) for n, i in enumerate(ids)]
    engine.on_update(Update(tokens=tokens, time_s=time_s, **more))


def test_the_bandwidth_in_use_counts_passes_and_not_tokens(engine):
    generation = engine.start()
    send_pass(engine, "one two", 3, 1.0)
    send_pass(engine, " three four five six seven", 7, 1.001)
    send_pass(engine, " eight", 2, 1.002, finish="length")
    stats = generation.poll()[-1].stats
    pass_bytes = engine.pipeline.model.bytes_per_token(torch.bfloat16, 14)
    assert (stats.generated_tokens, stats.drafted_tokens, stats.accepted_tokens) == (8, 12, 5)
    assert (stats.decode_tokens_per_s, stats.bytes_per_token) == (pytest.approx(3000), pass_bytes // 3)
    assert stats.mbu == pytest.approx(pass_bytes * 1000 / 1e10, rel=1e-4)


def test_drafts_beyond_a_stop_string_are_not_counted_as_accepted(engine):
    generation = engine.start(stop="three")
    send_pass(engine, "one two three four five", 7, 1.0)
    stats = generation.poll()[-1].stats
    assert (stats.generated_tokens, stats.drafted_tokens, stats.accepted_tokens) == (3, 7, 2)


def test_tokens_before_a_failure_are_given_and_then_it_is_raised(engine):
    generation = engine.start()
    assert generation.poll() == []
    engine.send("one")
    engine.send(error=MonolaneError("NaN logits"))
    wakes = engine.wakes
    assert [type(event) for event in generation.poll()] == [Started, Tokens, Text]
    assert engine.wakes > wakes
    for read in (generation.poll, lambda: list(generation)):
        with pytest.raises(MonolaneError, match="NaN logits"):
            read()


def test_cancelling_frees_a_waiting_reader(engine):
    generation = engine.start()
    threading.Timer(0.02, generation.cancel).start()
    assert list(generation) == []
    assert engine.cancelled


def test_a_dropped_generation_is_cancelled(engine):
    engine.start()
    assert engine.cancelled
