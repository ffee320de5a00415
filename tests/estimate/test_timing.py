"""The model of time: worked by hand, and against what was measured."""

import json
from dataclasses import asdict, replace

import pytest

from benchmarks import fit_estimate
from monolane.estimate.opening import open_workload
from monolane.estimate.timing import FITTED, FITTED_CARD, Costs, SizedPhase, token_us
from monolane.kernel.cards import CARDS

# At 1 TB/s, a megabyte streams in one microsecond.
ROUND = Costs(
    stream_share=1,
    phase_us=2,
    recurrence_us=5,
    window_us=1,
    plain_tb_per_s=10,
    fp8_tb_per_s=10,
    int4_tb_per_s=0.5,
    mxfp4_tb_per_s=0.5,
)
LARGE, SMALL = SizedPhase({"plain": 100e6}), SizedPhase({"plain": 1e6})


@pytest.mark.parametrize(
    ("phases", "expected_us"),
    [
        ([LARGE] * 3, 300),  # the ring hides every wait
        ([SMALL] * 3, 3 * 2.1),  # the stream is always ahead
        ([LARGE, replace(LARGE, routed=True)], 202),
        ([replace(SMALL, windows=3)], 4.1),
        ([SizedPhase({"int4": 100e6})], 202),
        ([replace(SMALL, recurrent=True), replace(SMALL, reduced=True)], 5.1 + 5.1),
        ([SizedPhase()] * 20 + [LARGE], 42 + 100 - 26.4),  # the ring is full long before
    ],
)
def test_a_token_takes_the_stream_and_what_the_ring_cannot_hide(phases, expected_us):
    assert token_us(phases, 1e12, ROUND) == pytest.approx(expected_us)


@pytest.mark.parametrize(
    ("name", "gpus", "all_reduces"),
    [
        ("Dense-2B", 1, 0),
        ("Dense-2B", 8, 2 + 30),
        ("Laneformer-2B", 1, 0),
        ("Laneformer-2B", 4, 2),
        ("Kimi-K2.6", 8, 2 + 122),
    ],
)
def test_only_undelayed_exchanges_between_gpus_are_waited_for(name, gpus, all_reduces):
    """Two are for the embedding and the choice of the token."""
    workload = open_workload(name, gpus)
    phases = workload.phases(0)
    assert sum(phase.reduced for phase in phases) == all_reduces
    share = sum(sum(phase.size_bytes.values()) for phase in phases) / workload.bytes_per_token(0)
    assert 1 <= share * gpus < (1.5 if name == "Kimi-K2.6" else 1.001)  # what is replicated comes on top


@pytest.fixture(scope="module")
def measurements():
    return list(fit_estimate.read(fit_estimate.RESULTS))


def errors_on(card, measurements):
    return {
        (each.model, each.precision, each.context): abs(each.error(FITTED))
        for each in measurements
        if each.card == card
    }


def beyond(bound, errors):
    return {case: error for case, error in errors.items() if error > bound}


def test_on_the_fitted_card_every_speed_is_within_a_tenth_even_of_shapes_left_out_of_the_fit(measurements):
    left_out = {each.shape for each in measurements if each.card == FITTED_CARD and not each.in_fit}
    assert left_out >= fit_estimate.HELD_OUT
    assert beyond(0.1, errors_on(FITTED_CARD, measurements)) == {}


def test_on_an_h100_nine_speeds_in_ten_are_within_a_tenth_and_all_within_a_quarter(measurements):
    errors = errors_on(CARDS["h100"], measurements)
    assert {model for model, *_ in errors} >= fit_estimate.HELD_OUT
    assert len(beyond(0.1, errors)) <= len(errors) / 10
    assert beyond(0.25, errors) == {}


def test_the_costs_are_those_that_the_other_shapes_give(measurements):
    kept = [each for each in measurements if each.in_fit]
    costs = fit_estimate.fit(kept, replace(FITTED, phase_us=2), steps=3)
    assert asdict(costs) == pytest.approx(asdict(FITTED), rel=0.01)


@pytest.mark.parametrize(
    "change",
    [
        {"rank_of": 8},
        {"stored_experts": 16},
        {"kv_cache_dtype": "fp8"},
        {"sampling": {"temperature": 0.7}},
        {"model": "GLM-4.7-Flash"},
    ],
    ids=str,
)
def test_a_row_that_timed_other_work_is_not_fitted_to(change, tmp_path):
    row = {"model": "Qwen3-Coder-30B-A3B", "device": "NVIDIA H200", "backend": "cuda", "precision": "bfloat16"}
    row |= {"speculate": "off", "sampling": {"temperature": 0.0}, "context": 128, "tokens": 256}
    row |= {"decode_tokens_per_s": 600}
    (path := tmp_path / "rows.jsonl").write_text(f"{json.dumps(row)}\n{json.dumps(row | change)}\n")
    assert len(list(fit_estimate.read([path]))) == 1
