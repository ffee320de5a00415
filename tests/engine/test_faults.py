import gc
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

from monolane.engine import Engine, Request
from monolane.errors import BusyError, ContextOverflowError, DeviceLostError, MonolaneError, RequestError
from monolane.jobs import JobError
from monolane.memory.pages import PageTable
from monolane.sampling import Sampling
from tests.engine.rig import PATIENCE_S, VOCAB, Answer, Ledger, ask, expected_answer, text


def assert_serves(engine):
    assert ask(engine, text(50), 10).wait().ids == expected_answer(text(50), 10)
    assert engine.status().pages_in_use == 0


def hold_prefill(ledger):
    """Returns an event that is set inside the first prefill, and one that lets it go on."""
    entered, proceed = threading.Event(), threading.Event()
    ledger.before_prefill = lambda *_: (entered.set(), proceed.wait(PATIENCE_S))
    return entered, proceed


def raise_once(owner, hook, error):
    usual = getattr(owner, hook)

    def fault(*arguments):
        setattr(owner, hook, usual)
        raise error

    setattr(owner, hook, fault)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": []}, "empty"),
        ({"prompt": [1, VOCAB]}, "token id 1000 in the prompt is out of range"),
        ({"prompt": [-1]}, "token id -1 in the prompt"),
        ({"prompt": [1, 2**70]}, f"token id {2**70} in the prompt"),
        ({"prompt": [1.5]}, "must be integers"),
        ({"forced": [VOCAB]}, "forced"),
        ({"stop_ids": frozenset({VOCAB})}, "stop token ids is out of range"),
        ({"stop_ids": frozenset(range(65))}, "at most 64"),
        ({"sampling": Sampling(logit_bias={VOCAB: 1.0})}, "logit_bias"),
        ({"sampling": Sampling(logprobs=21)}, "logprobs"),
        ({"prompt_logprobs": -1}, "prompt_logprobs"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"logits": torch.empty(3, VOCAB), "max_tokens": 4}, "logits"),
    ],
)
def test_a_bad_request_is_refused_at_once(fields, cause):
    engine = Engine(Ledger())
    with pytest.raises(RequestError, match=cause):
        ask(engine, **{"prompt": [1], **fields})
    assert_serves(engine)


def test_a_prompt_must_leave_room_for_one_token():
    engine = Engine(Ledger(max_positions=32))
    assert ask(engine, text(31), 100).wait().ids == expected_answer(text(31), 1)
    with pytest.raises(ContextOverflowError) as refusal:
        ask(engine, text(32), 1)
    assert (refusal.value.prompt_tokens, refusal.value.limit_tokens) == (32, 32)


def test_a_full_queue_refuses_until_there_is_room():
    engine = Engine(ledger := Ledger(), max_queue=2)
    entered, proceed = hold_prefill(ledger)
    answers = [ask(engine, text(9), 2)]
    assert entered.wait(PATIENCE_S)
    answers.append(ask(engine, text(9), 2))
    with pytest.raises(BusyError):
        ask(engine, text(9), 2)
    assert (engine.status().running, engine.status().waiting) == (1, 1)
    proceed.set()
    assert [answer.last.finish for answer in answers] == ["length"] * 2
    assert_serves(engine)


def test_cancelling_in_the_queue_and_in_prefill_stops_the_work():
    engine = Engine(ledger := Ledger())
    entered, proceed = hold_prefill(ledger)
    prefilling, queued = ask(engine, text(200)), ask(engine, text(200, 1))
    assert entered.wait(PATIENCE_S)
    for answer in (queued, prefilling, queued):
        answer.ticket.cancel()
    proceed.set()
    assert (prefilling.last.finish, queued.last.finish) == ("cancelled", "cancelled")
    assert (ledger.prefills, ledger.runs) == ([(0, 16)], [])
    assert_serves(engine)


def test_cancelling_in_decode_stops_the_run():
    engine = Engine(ledger := Ledger(page_count=50_000, pass_s=1e-3))
    answer = ask(engine, text(9)).wait_for_start()
    answer.ticket.cancel()
    assert answer.last.finish == "cancelled"
    assert ledger.runs[-1].over
    assert_serves(engine)


@pytest.mark.parametrize("hook", ["before_prefill", "before_pass", "decode"])
@pytest.mark.parametrize(
    ("error", "cause"),
    [(torch.OutOfMemoryError("CUDA"), "out of memory"), (ValueError("odd"), "odd"), (MonolaneError("late"), "late")],
)
def test_the_engine_serves_on_after_the_backend_raises(hook, error, cause):
    engine = Engine(ledger := Ledger())
    raise_once(ledger, hook, error)
    failure = ask(engine, text(50), 10).last.error
    assert isinstance(failure, MonolaneError)
    assert cause in str(failure)
    assert_serves(engine)


def test_the_engine_serves_on_after_a_fault_in_its_own_accounts(monkeypatch):
    engine = Engine(Ledger())
    with monkeypatch.context() as patch:
        patch.setattr(PageTable, "grow", lambda *_: {}["page"])
        assert "KeyError" in str(ask(engine, text(50), 10).last.error)
    assert_serves(engine)


def test_a_job_error_fails_that_request_alone():
    engine = Engine(ledger := Ledger(max_jobs=8, page_count=500, pass_s=1e-3))

    def fail_the_second(run):
        if len(run.jobs) == 2:
            run.over = True
            raise JobError([job.tokens[0] for job in run.jobs].index(1), "the logits are NaN")

    ledger.before_pass = fail_the_second
    sound, failing = ask(engine, text(5), 300), ask(engine, text(5, 1), 300)
    assert "NaN" in str(failing.last.error)
    assert sound.wait().ids == expected_answer(text(5), 300)


@pytest.mark.parametrize("error", [DeviceLostError("illegal address"), torch.AcceleratorError("illegal address")])
def test_a_lost_device_fails_all_requests_in_flight_and_all_later_ones(error):
    engine = Engine(ledger := Ledger())
    _, proceed = hold_prefill(ledger)
    raise_once(ledger, "before_pass", error)
    answers = [ask(engine, text(100, first)) for first in range(4)]
    proceed.set()
    assert all(isinstance(answer.last.error, DeviceLostError) for answer in answers)
    assert "illegal address" in str(engine.status().lost)
    with pytest.raises(DeviceLostError):
        ask(engine, [1])


class Counting:
    """Allows only 100, then only 101, and so on."""

    def __init__(self, fails_at=None):
        self.next, self.fails_at = 100, fails_at

    def mask(self, wait_s):
        if self.next == self.fails_at:
            raise RuntimeError("stuck")
        return np.packbits(np.arange(1024) == self.next, bitorder="little").view(np.int32)

    def accept(self, token_id):
        assert token_id == self.next
        self.next += 1


def test_the_next_mask_is_sent_before_the_caller_hears_of_a_token():
    engine, answer, ready = Engine(ledger := Ledger()), Answer(), []

    def listen(update):
        ready.append(bool(ledger.runs[-1].masks))
        answer(update)

    engine.submit(Request(prompt=[1], sampling=Sampling(), max_tokens=4, constraint=Counting()), listen)
    assert answer.wait().ids == [100, 101, 102, 103]
    assert (ready, len(ledger.runs)) == ([True, True, True, False], 1)


def test_a_run_that_ends_unasked_is_started_again_with_the_same_mask():
    engine, parks = Engine(ledger := Ledger()), iter([True, False, True, True] * 9)
    ledger.before_pass = lambda run: next(parks) and run.stop()
    assert ask(engine, [1], 5, constraint=Counting()).wait().ids == [100, 101, 102, 103, 104]
    assert len(ledger.runs) > 5


@pytest.mark.parametrize("fails_at", [100, 103])
def test_a_constraint_that_raises_fails_its_request_alone(fails_at):
    engine = Engine(Ledger(max_jobs=8, pass_s=1e-3))
    sound, failing = ask(engine, text(5), 60), ask(engine, [1], 60, constraint=Counting(fails_at))
    assert "stuck" in str(failing.last.error)
    assert sound.wait().ids == expected_answer(text(5), 60)


def test_a_listener_that_raises_cancels_its_request():
    engine, answer = Engine(Ledger()), Answer()
    engine.submit(Request(prompt=[1], sampling=Sampling()), lambda update: (answer(update), 1 / 0))
    assert (answer.last.finish, len(answer.ids)) == ("cancelled", 1)
    assert_serves(engine)


def test_closing_fails_what_is_in_flight_and_refuses_more():
    engine = Engine(Ledger(page_count=50_000, pass_s=1e-3))
    answer = ask(engine, [1]).wait_for_start()
    engine.close()
    engine.close()
    assert "closed" in str(answer.last.error)
    with pytest.raises(MonolaneError, match="closed"):
        ask(engine, [1])


def test_a_dropped_engine_stops_its_run_and_frees_its_backend():
    engine = Engine(Ledger(page_count=50_000, pass_s=1e-3))
    backend, answer = weakref.ref(engine.backend), ask(engine, [1]).wait_for_start()
    del engine
    assert answer.done.is_set()
    gc.collect()  # the ledger and its runs refer to each other
    assert backend() is None


def test_a_process_that_exits_midway_stops_its_run_first():
    script = """
from monolane.engine import Engine
from tests.engine import rig
rig.LedgerRun.stop = lambda run: (print("stopped"), setattr(run, "over", True))
engine = Engine(rig.Ledger(page_count=50_000, pass_s=0.01))
rig.ask(engine, [1]).wait_for_start()
"""
    root = Path(__file__).parents[2]
    result = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout, result.stderr) == (0, "stopped\n", "")
