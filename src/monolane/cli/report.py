"""A benchmark's results, as a table or as JSON. Each is printed when it is known, so a run cut short loses none."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from monolane.bench.concurrency import Concurrent
from monolane.bench.measure import Speed, extra_memory_bytes, sampling_in_effect
from monolane.bench.replay import Contrast
from monolane.bench.served import Served
from monolane.cli.terminal import dtype_name, kv_cache_dtype, precision, print_json
from monolane.kernel.launch import PhaseTime
from monolane.llm.pipeline import Pipeline
from monolane.sampling import SamplingParams

_ROW = "{:<13}{:>9}{:>11}{:>16}{:>10}{:>9}{:>7}"
_CONCURRENT = "{:>9}{:>10}{:>15}{:>16}{:>16}{:>14}"
_REPLAY = "{:<12}{:<11}{:>8}{:>11}{:>15}{:>9}{:>10}{:>10}"
_PHASE = "    {:<18}{:>10}{:>10}{:>8}"


class Report:
    def __init__(self, model: str, pipeline: Pipeline, tokens: int, params: SamplingParams, *, as_json: bool) -> None:
        self._pipeline = pipeline
        self._as_json = as_json
        self._headed = False
        self._conditions: dict[str, Any] = {
            "model": model,
            "device": pipeline.info.device_name,
            "tensor_parallel_size": pipeline.info.ranks,
            "precision": precision(pipeline),
            "kv_cache_dtype": kv_cache_dtype(pipeline),
            "speculate": pipeline.info.drafter or "off",
            "random_weights": pipeline.checkpoint.random_weights,
            "tokens": tokens,
            "sampling": sampling_in_effect(params),
        }
        self._conditions |= {name: value for name, value in asdict(pipeline.model.portion).items() if value}
        if (capacity := pipeline.info.capacity).offloadable_bytes:
            self._conditions["table_memory"] = "host" if capacity.offloaded else "gpu"
        if drafter := pipeline.engine.backend.network.model.drafter:
            self._conditions["draft_precision"] = precision(pipeline, drafter.stages)

    def ours(self, speed: Speed, phases: Sequence[PhaseTime]) -> None:
        self._own_row(speed, _profile(phases))
        self._phases(phases)

    def dictated(self, speed: Speed, phases: Sequence[PhaseTime], plain: Speed, acceptance: float, drafts: int) -> None:
        """`plain` is the same model at the same context, loaded without its drafter."""
        tokens = self._conditions["tokens"]
        per_pass = tokens / (tokens - speed.accepted_tokens)
        speedup = speed.decode_tokens_per_s / plain.decode_tokens_per_s
        self._conditions |= {"dictated_acceptance": acceptance, "draft_tokens": drafts}
        self._own_row(speed, {"tokens_per_pass": per_pass, "speedup": speedup, **_profile(phases)})
        if not self._as_json:
            print(
                f"    {per_pass:.2f} tokens a pass, dictated: {speedup:.2f}x the speed of speculation off", flush=True
            )
        self._phases(phases)

    def served(self, speed: Speed, served: Served) -> None:
        self._own_row(speed, asdict(served))
        if not self._as_json:
            http, schema = served.http_tokens_per_s, served.schema_tokens_per_s
            print(f"    over HTTP: {_beside(http, speed.decode_tokens_per_s)} through the library")
            print(f"    under a JSON schema: {_beside(schema, served.no_schema_tokens_per_s)} without it")
            turn = f"{served.turn_cached_tokens:,} tokens cached and {served.turn_new_tokens:,} new"
            print(f"    a turn with {turn}: first token in {served.turn_ttft_ms:,.1f} ms", flush=True)

    def baseline(self, speed: Speed) -> None:
        conditions: dict[str, Any] = {"sampling": sampling_in_effect(SamplingParams()), "speculate": "off"}
        if speed.backend == "transformers":
            conditions |= {"precision": dtype_name(self._pipeline.engine.backend.dtype), "tensor_parallel_size": 1}
            conditions["kv_cache_dtype"] = "auto"
        self._row(speed, conditions)
        given = self._conditions | conditions
        if not self._as_json and _mode(given) != _mode(self._conditions):
            print(f"    {_mode(given)}", flush=True)

    def concurrent(self, context: int, result: Concurrent) -> None:
        if self._as_json:
            print_json({**self._conditions, "backend": self._pipeline.info.name, "context": context, **asdict(result)})
            return
        columns = ("context", "requests", "tokens/s each", "total tokens/s", "tokens/s alone", "time a pass")
        self._head(_CONCURRENT.format(*columns))
        speeds = (result.per_request_tokens_per_s, result.total_tokens_per_s, result.alone_tokens_per_s)
        ratio = "n/a" if result.pass_ratio is None else f"{result.pass_ratio:.2f}x"
        print(_CONCURRENT.format(f"{context:,}", result.concurrency, *(f"{each:,.1f}" for each in speeds), ratio))
        if result.requests_per_pass < result.concurrency:
            print(f"    they take turns, {result.requests_per_pass} in a pass")
        sys.stdout.flush()

    def replayed(self, text: str, answers: int, contrast: Contrast) -> None:
        for mode, totals, speedup in (("off", contrast.off, 1.0), ("lookup", contrast.lookup, contrast.speedup)):
            if self._as_json:
                labels = {"backend": self._pipeline.info.name, "replay": text, "answers": answers, "speculate": mode}
                derived = {"tokens_per_pass": totals.tokens_per_pass, "speedup": speedup}
                print_json({**self._conditions, **labels, **asdict(totals), **derived})
                continue
            columns = ("text", "speculate", "tokens", "tokens/s", "tokens a pass", "drafted", "accepted", "speed-up")
            self._head(_REPLAY.format(*columns), replay=True)
            speeds = (f"{totals.decode_tokens_per_s:,.1f}", f"{totals.tokens_per_pass:.2f}")
            drafts = (f"{totals.drafted_tokens:,}", f"{totals.accepted_tokens:,}")
            print(_REPLAY.format(text, mode, f"{totals.tokens:,}", *speeds, *drafts, f"{speedup:.3f}x"), flush=True)

    def _own_row(self, speed: Speed, more: dict[str, Any]) -> None:
        extra_bytes = extra_memory_bytes(self._pipeline)
        self._row(speed, {"extra_gpu_bytes": extra_bytes, **more})
        if speed.drafted_tokens and not self._as_json and "dictated_acceptance" not in self._conditions:
            loops = (
                ", on random weights, whose answers say nothing of real text"
                if self._conditions["random_weights"]
                else ""
            )
            print(f"    {speed.accepted_tokens:,} of {speed.drafted_tokens:,} drafts accepted{loops}", flush=True)
        if extra_bytes is not None and not self._as_json:
            print(f"    peak GPU memory beside the weights and the KV pool: {extra_bytes / 1e9:.2f} GB", flush=True)

    def _phases(self, phases: Sequence[PhaseTime]) -> None:
        if phases and not self._as_json:
            total_us = sum(phase.wait_us + phase.work_us for phase in phases)
            print(_PHASE.format("phase, per pass", "wait us", "work us", "share"))
            for phase in phases:
                share = f"{(phase.wait_us + phase.work_us) / (total_us or 1):.1%}"
                print(_PHASE.format(phase.name, f"{phase.wait_us:,.1f}", f"{phase.work_us:,.1f}", share), flush=True)

    def _row(self, speed: Speed, more: dict[str, Any]) -> None:
        if self._as_json:
            print_json({**self._conditions, **asdict(speed), **more})
            return
        self._head(_ROW.format("", "context", "tokens/s", "first token ms", "GB/token", "GB/s", "MBU"))
        cells = (
            f"{speed.context:,}",
            f"{speed.decode_tokens_per_s:,.1f}",
            "n/a" if speed.ttft_ms is None else f"{speed.ttft_ms:,.1f}",
            f"{speed.bytes_per_token / 1e9:,.3f}",
            f"{speed.bytes_per_token * speed.decode_tokens_per_s / 1e9:,.1f}",
            "n/a" if speed.mbu is None else f"{speed.mbu:.1%}",
        )
        print(_ROW.format(speed.backend, *cells), flush=True)

    def _head(self, columns: str, *, replay: bool = False) -> None:
        if self._headed:
            return
        self._headed, given = True, self._conditions
        sampling = ", ".join(f"{name} {value}" for name, value in given["sampling"].items())
        backend = self._pipeline.info
        if replay:
            print(f"A replay of dictated answers: {given['model']}, {_weights(given)}, {backend}, {sampling}")
        else:
            print(f"{given['model']}, {_mode(given)}, {backend}, {given['tokens']} tokens, {sampling}")
        if stored := given.get("stored_experts"):
            print(f"Only {stored} experts a layer are stored, and the router's choices are folded onto them.")
        if ranks := given.get("rank_of"):
            print(f"One rank of {ranks}, without the sums over the ranks: an upper bound for {ranks} GPUs.")
        print(columns)


def _weights(conditions: dict[str, Any]) -> str:
    cache = ", an FP8 KV cache" if conditions["kv_cache_dtype"] == "fp8" else ""
    return f"{'random ' if conditions['random_weights'] else ''}{conditions['precision']} weights{cache}"


def _mode(conditions: dict[str, Any]) -> str:
    mode = f"{_weights(conditions)}, speculation {conditions['speculate']}"
    if acceptance := conditions.get("dictated_acceptance"):
        return f"{mode} with {conditions['draft_tokens']} drafts and a dictated acceptance of {acceptance:g}"
    return mode


def _profile(phases: Sequence[PhaseTime]) -> dict[str, Any]:
    return {"profile": [asdict(phase) for phase in phases]} if phases else {}


def _beside(tokens_per_s: float, other: float) -> str:
    return f"{tokens_per_s:,.1f} tokens/s, {tokens_per_s / other:.1%} of the {other:,.1f}"
