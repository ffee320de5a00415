import os
import re
import signal
from contextlib import closing

import pytest

from monolane import MonolaneError, SamplingParams
from monolane.backends import BackendOptions
from monolane.bench import served
from monolane.bench.measure import fixed_length
from monolane.bench.served import while_serving
from monolane.bench.subject import open_pipeline, write_tokenizer
from monolane.llm.output import output_of
from monolane.llm.request import Chat, Turn
from monolane.text.tokenizer import Tokenizer
from tests.support.checkpoints import write_checkpoint

VOCAB = 52_000
TEXT = "def fibonacci(n):\n    return extraordinarily_long_name[n]"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory, smollm2):
    sizes = {"vocab_size": VOCAB, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    folder = write_checkpoint(tmp_path_factory.mktemp("shape"), **sizes)
    options = BackendOptions(backend="torch", dtype="float32")
    with closing(
        open_pipeline(str(folder), 1300, options, random_weights=True, tokenizer=str(smollm2), prefix_cache=True)
    ) as pipeline:
        yield pipeline


def test_padding_is_distinct_text_that_changes_no_encoding(pipeline, smollm2):
    real, padded = Tokenizer.open(smollm2), pipeline.tokenizer
    assert len(padded) == VOCAB
    assert padded.encode(TEXT) == real.encode(TEXT)
    assert len({padded.token_bytes(token) for token in range(len(real), VOCAB)} - {b""}) == VOCAB - len(real)


def test_a_tokenizer_is_cut_to_a_smaller_vocabulary(tmp_path, smollm2):
    write_tokenizer(str(smollm2), tmp_path, 1000)
    cut = Tokenizer.open(tmp_path)
    assert len(cut) == 1000
    assert cut.decode(cut.encode(TEXT)) == TEXT


def test_random_weights_work_through_the_schema_and_do_not_idle_in_it(pipeline):
    params = served.structured_params(pipeline, fixed_length(SamplingParams(seed=1), 200))
    output = output_of(pipeline.start(Turn(input=Chat(messages=HELLO), params=params, json_schema=served.SCHEMA)))
    assert output.finish_reason == "length"
    assert output.text.count('"severity"') >= 2
    assert not re.search(r"\s{10}", output.text)


def test_the_turn_finds_its_context_cached_and_every_speed_is_measured(pipeline):
    rows = []
    served.measure_served(pipeline, [320], 24, SamplingParams(), lambda *row: rows.append(row))
    [(library, http)] = rows
    assert 320 - pipeline.info.capacity.page_tokens <= http.turn_cached_tokens <= 320
    assert 800 <= http.turn_new_tokens <= 900
    for tokens_per_s in (http.http_tokens_per_s, http.schema_tokens_per_s, http.no_schema_tokens_per_s):
        assert 0.05 < tokens_per_s / library.decode_tokens_per_s < 20


def test_a_refused_request_ends_the_server_and_names_its_cause(pipeline):
    with pytest.raises(MonolaneError, match="temperature"):
        while_serving(pipeline, lambda ask: ask({"messages": HELLO, "temperature": -1}))


def test_ctrl_c_is_not_lost_in_the_server(pipeline):
    def work(ask):
        ask({"messages": HELLO, "max_tokens": 1})
        os.kill(os.getpid(), signal.SIGINT)
        for _ in range(100):
            ask({"messages": HELLO, "max_tokens": 100})

    with pytest.raises(KeyboardInterrupt):
        while_serving(pipeline, work)
