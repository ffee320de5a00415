import json
import time
from contextlib import closing

import pytest

from monolane.backends import BackendOptions
from monolane.bench.measure import Speed, measure
from monolane.bench.subject import open_pipeline
from tests.support.checkpoints import write_checkpoint


def test_speed_is_that_of_the_backend_whatever_the_checkpoint_asks_for(tmp_path):
    folder = write_checkpoint(tmp_path, num_hidden_layers=1)
    wishes = {"do_sample": True, "temperature": 0.6, "repetition_penalty": 1.1, "eos_token_id": list(range(60))}
    (folder / "generation_config.json").write_text(json.dumps(wishes))
    with closing(open_pipeline(str(folder), 110, BackendOptions(backend="torch"))) as pipeline:
        backend, jobs, passes_s = pipeline.engine.backend, [], []
        decode, logits = backend.decode, backend.network.logits
        backend.decode = lambda given: jobs.extend(given) or decode(given)
        backend.network.logits = lambda x: time.sleep(0.02) or passes_s.append(time.perf_counter()) or logits(x)
        speed = measure(pipeline, context=100, tokens=10, repeats=1)
    assert {(job.sampling.temperature, job.sampling.penalises, job.stop_ids) for job in jobs} == {
        (0, False, frozenset())
    }
    assert len(passes_s) == 20
    assert speed.decode_tokens_per_s == pytest.approx(9 / (passes_s[-1] - passes_s[10]), rel=0.15)


def test_a_rival_at_half_the_speed_has_half_the_mbu():
    ours = Speed(backend="cuda", context=1, decode_tokens_per_s=1000, ttft_ms=5, bytes_per_token=10**9, mbu=0.8)
    assert ours.at("other", 500, None, 10**9).mbu == pytest.approx(0.4)
    assert ours.at("on wider weights", 250, None, 2 * 10**9).mbu == pytest.approx(0.4)
