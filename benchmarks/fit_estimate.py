"""Fits the costs behind `monolane estimate` to measured speeds: python benchmarks/fit_estimate.py [RESULTS...]

RESULTS have lines of `monolane bench --json`. Only the H200's are fitted to, and the other cards' test the fit.
The costs that this prints belong in src/monolane/estimate/timing.py.
"""

import argparse
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, astuple, dataclass
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from monolane.estimate.opening import open_workload
from monolane.estimate.timing import FITTED_CARD, Costs, SizedPhase, token_us
from monolane.kernel.cards import CARDS, Card
from monolane.weights.formats import Kind

RESULTS = sorted((Path(__file__).parent / "results").glob("*.jsonl"))
# All their rows stay out of the fit.
HELD_OUT = {"Dense-2B", "Qwen3-1.7B", "Qwen2.5-Coder-1.5B", "Llama-3.1-8B", "gpt-oss-120b", "Qwen3.6-35B-A3B"}

# Roughly what profiles show. A rate must start low enough to bind somewhere, or nothing would move it.
_START = Costs(
    stream_share=0.95,
    phase_us=2.0,
    recurrence_us=5.0,
    window_us=0.7,
    plain_tb_per_s=6.0,
    fp8_tb_per_s=4.0,
    int4_tb_per_s=4.0,
    mxfp4_tb_per_s=3.0,
)
# Keys of rows that time something else, or the same twice.
_OTHERS = ("replay", "projection", "turn_ttft_ms", "stored_experts", "rank_of")
_STEPS = 12
_NUDGE = 1e-3  # of a cost's logarithm, to take a derivative
_DAMPING = 1e-3  # keeps a cost in place if no measurement depends on it


@dataclass(frozen=True)
class Measurement:
    card: Card
    model: str
    precision: str
    context: int
    tokens_per_s: float
    halves: Sequence[Sequence[SizedPhase]]  # a token in each half of the answer: attention may gain a phase between

    @property
    def shape(self) -> str:
        return self.model.removesuffix("-FP8")

    @property
    def in_fit(self) -> bool:
        return self.card == FITTED_CARD and self.shape not in HELD_OUT

    def error(self, costs: Costs) -> float:
        """Of the expected speed, as a share of the measured."""
        mean_us = fmean(token_us(phases, self.card.bandwidth_bytes_per_s, costs) for phases in self.halves)
        return 1e6 / mean_us / self.tokens_per_s - 1


def read(paths: Sequence[Path]) -> Iterator[Measurement]:
    """The rows of single greedy requests without speculation, in the kernel, on a card that `estimate` knows."""
    opened, cards = cache(open_workload), {name: card for card in CARDS.values() for name in card.device_names}
    for row in (json.loads(line) for path in paths for line in path.read_text().splitlines() if line.strip()):
        alone = row["speculate"] == "off" and "decode_tokens_per_s" in row and row.keys().isdisjoint(_OTHERS)
        plain = row["sampling"] == {"temperature": 0} and row.get("kv_cache_dtype", "auto") == "auto"
        if not (alone and plain) or row["backend"] != "cuda" or row["device"] not in cards:
            continue
        workload, kind = opened(row["model"], 1, None), row["precision"].partition("-")[0]
        if workload.caveat:  # `estimate` marks such a model's speed as a projection
            continue
        if kind in get_args(Kind) and not any(kind in phase.size_bytes for phase in workload.phases(0)):
            workload = opened(row["model"], 1, kind)  # it was quantised while loading
        halves = [workload.phases(row["context"] + row["tokens"] * quarters // 4) for quarters in (1, 3)]
        card = cards[row["device"]]
        yield Measurement(card, row["model"], row["precision"], row["context"], row["decode_tokens_per_s"], halves)


def fit(measurements: Sequence[Measurement], start: Costs = _START, steps: int = _STEPS) -> Costs:
    """Least squares by Gauss-Newton steps. In logarithms, so that costs stay positive and every row counts alike."""

    def costs_at(logs: NDArray[np.float64]) -> Costs:
        return Costs(**dict(zip(asdict(start), np.exp(logs).tolist(), strict=True)))

    def residuals(logs: NDArray[np.float64]) -> NDArray[np.float64]:
        costs = costs_at(logs)
        return np.array([math.log1p(each.error(costs)) for each in measurements])

    logs = np.log(astuple(start))
    axes = np.eye(len(logs))
    for _ in range(steps):
        here = residuals(logs)
        slopes = np.array([residuals(logs + _NUDGE * axis) - here for axis in axes]) / _NUDGE
        logs = logs - np.linalg.solve(slopes @ slopes.T + _DAMPING * axes, slopes @ here)
    return costs_at(logs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="*", type=Path, default=RESULTS)
    measurements = list(read(parser.parse_args().results))
    costs = fit([each for each in measurements if each.in_fit])
    print("FITTED = Costs(", *(f"    {name}={value:.3g}," for name, value in asdict(costs).items()), ")\n", sep="\n")
    print("| Card | Model | Weights | Context | In the fit | Error | Error when fitted to all other shapes |")
    print("|---|---|---|--:|---|--:|--:|")
    without = cache(
        lambda shape: fit([each for each in measurements if each.card == FITTED_CARD and each.shape != shape])
    )
    for each in measurements:
        cells = (each.card.name, each.model, each.precision, f"{each.context:,}", "yes" if each.in_fit else "no")
        errors = (f"{each.error(fitted):+.1%}" for fitted in (costs, without(each.shape)))
        print("|", " | ".join((*cells, *errors)), "|", flush=True)


if __name__ == "__main__":
    main()
