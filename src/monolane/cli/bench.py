"""`monolane bench`: how fast requests run."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from monolane.cli.options import AsJson, EngineFlags, ModelName, RandomWeights, SamplingFlags, grouped, integers
from monolane.errors import MonolaneError

_DEFAULT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CONTEXT, _TOKENS = "128", 256


@grouped
def bench(
    model: ModelName,
    engine: EngineFlags,
    sampling: SamplingFlags,
    random_weights: RandomWeights = False,
    context: Annotated[str, typer.Option(metavar="N,N", help="The prompt lengths to measure at.")] = _CONTEXT,
    tokens: Annotated[int, typer.Option(min=2, help="The length of each timed answer.")] = _TOKENS,
    cached: Annotated[bool, typer.Option("--cached", help="Prefill each prompt once, and time only decoding.")] = False,
    profile: Annotated[bool, typer.Option("--profile", help="Add the kernel's wait and work in each phase.")] = False,
    baseline: Annotated[bool, typer.Option("--baseline", help="Add transformers and a bare read loop.")] = False,
    http: Annotated[bool, typer.Option("--http", help="Add the server: a stream, a cached turn, a schema.")] = False,
    concurrency: Annotated[int | None, typer.Option(min=1, metavar="N", help="Run this many requests at once.")] = None,
    acceptance: Annotated[
        float | None,
        typer.Option(metavar="A", help="Dictate that a learned drafter gains A tokens a pass, and compare with none."),
    ] = None,
    replay: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH", help="Dictate real edits, with and without speculation: a git repository or JSONL."
        ),
    ] = None,
    edits: Annotated[int | None, typer.Option(min=1, metavar="N", help="How many edits --replay takes.")] = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="For --http and --replay on random weights. SmolLM2's if unset."),
    ] = None,
    stored_experts: Annotated[
        int | None,
        typer.Option(metavar="N", help="On random weights, store N experts a layer and fold the router's onto them."),
    ] = None,
    rank_of: Annotated[
        int | None,
        typer.Option(metavar="N", help="On random weights, time one of N tensor-parallel ranks, without the link."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure tokens/s, time to the first token and MBU. Greedy and without speculation, unless flags say so."""
    contexts, params = integers("--context", context), sampling.params()
    if min(contexts) < 1:
        raise MonolaneError("every --context must be at least 1")
    if http and (profile or baseline):
        raise MonolaneError("--http runs with the prefix cache on, so --profile and --baseline need a run of their own")
    if sum((http, concurrency is not None, replay is not None, profile or baseline)) > 1:
        raise MonolaneError("--concurrency and --replay each need a run of their own")
    if cached and (concurrency is not None or replay is not None):
        raise MonolaneError("--concurrency and --replay have no prompt to reuse: drop --cached")
    if tokenizer is not None and not ((http or replay) and random_weights):
        raise MonolaneError("--tokenizer needs --random-weights, and --http or --replay")
    if edits is not None and replay is None:
        raise MonolaneError("--edits needs --replay")
    if replay is not None and ((context, tokens) != (_CONTEXT, _TOKENS) or engine.speculate not in (None, "lookup")):
        raise MonolaneError("--replay sets its own lengths and speculation: drop --context, --tokens and --speculate")
    if replay is not None and engine.draft_model is not None:
        raise MonolaneError("--replay measures lookup. Time a --draft-model with --acceptance")
    if acceptance is not None and (http or baseline or concurrency is not None or replay is not None):
        raise MonolaneError("--acceptance needs a run of its own, though --profile may join it")
    if (stored_experts, rank_of) != (None, None) and not random_weights:
        raise MonolaneError("--stored-experts and --rank-of change what the model computes: add --random-weights")
    if (stored_experts, rank_of) != (None, None) and baseline:
        raise MonolaneError("--baseline runs the whole model in transformers: drop --stored-experts and --rank-of")
    if rank_of is not None and (http or replay is not None):
        raise MonolaneError("--http and --replay need the whole vocabulary, and --rank-of has only its share")

    from monolane.backends import BackendOptions
    from monolane.backends.options import RANK_COUNTS
    from monolane.bench import measure, served
    from monolane.bench.baseline import baselines
    from monolane.bench.concurrency import answer_tokens, measure_concurrent
    from monolane.bench.edits import read_edits
    from monolane.bench.replay import measure_replay, write_scripts
    from monolane.bench.subject import free_memory, most_drafts, open_pipeline, open_tokenizer
    from monolane.cli.report import Report
    from monolane.kernel.launch import PhaseTime
    from monolane.llm.pipeline import Pipeline
    from monolane.models.model import Portion

    if rank_of not in (None, *RANK_COUNTS[1:]):
        raise MonolaneError(f"--rank-of must be one of {', '.join(map(str, RANK_COUNTS[1:]))}, not {rank_of}")
    portion = Portion(stored_experts, rank_of)
    cached = cached or acceptance is not None  # --acceptance times only decoding, so one prefill will do
    learned = acceptance is not None or engine.draft_model is not None
    options = engine.options(speculate="lookup" if replay is not None else "auto" if learned else "off")
    tokenizer = tokenizer or (_DEFAULT_TOKENIZER if random_weights else model)

    def load(positions: int, options: BackendOptions = options, **more: Any) -> tuple[Pipeline, Report]:
        pipeline = open_pipeline(model, positions, options, random_weights=random_weights, portion=portion, **more)
        return pipeline, Report(model, pipeline, tokens, params, as_json=as_json)

    def timed(pipeline: Pipeline, length: int, **turn: Any) -> tuple[measure.Speed, Sequence[PhaseTime]]:
        phases = measure.profile(pipeline, length, tokens, params, **turn) if profile else ()
        speed = measure.measure(pipeline, length, tokens, params, **turn)
        return replace(speed, ttft_ms=None) if cached else speed, phases

    def own_speeds(pipeline: Pipeline, report: Report) -> list[measure.Speed]:
        speeds = []
        for length in contexts:
            speed, phases = timed(pipeline, length)
            report.ours(speed, phases)
            speeds.append(speed)
        return speeds

    if replay is not None:
        texts = write_scripts(read_edits(replay.expanduser(), edits), open_tokenizer(tokenizer))
        pipeline, report = load(max(len(script) for scripts in texts.values() for script in scripts))
        for name, scripts in texts.items():
            report.replayed(name, len(scripts), measure_replay(pipeline, scripts, params))
    elif concurrency is not None:
        pipeline, report = load(max(contexts) + answer_tokens(tokens, concurrency), sequences=concurrency)
        for length in contexts:
            report.concurrent(length, measure_concurrent(pipeline, length, concurrency, tokens, params))
    elif http:
        positions = max(contexts) + max(tokens, served.NEW_TOKENS) + served.TEMPLATE_TOKENS
        pipeline, report = load(positions, tokenizer=tokenizer, prefix_cache=True)
        served.measure_served(pipeline, contexts, tokens, params, report.served)
    elif acceptance is not None:
        positions = max(contexts) + tokens
        drafts = most_drafts(model, positions, options, random_weights=random_weights, portion=portion)
        _check_acceptance(acceptance, drafts)
        # Loaded apart: an idle drafter still has its cache to keep up, which would flatter the ratio.
        off = replace(options, speculate="off", draft_model=None, draft_quantization=None)
        pipeline, report = load(positions, off, prefix_cache=cached)
        plain = own_speeds(pipeline, report)
        pipeline.close()
        del pipeline, report
        free_memory()
        pipeline, report = load(positions, prefix_cache=cached)
        for length, without in zip(contexts, plain, strict=True):
            report.dictated(*timed(pipeline, length, dictated_acceptance=acceptance), without, acceptance, drafts)
    else:
        pipeline, report = load(max(contexts) + tokens, prefix_cache=cached)
        speeds = own_speeds(pipeline, report)
        for speed in baselines(pipeline, speeds, tokens) if baseline else ():
            report.baseline(speed)


def _check_acceptance(acceptance: float, drafts: int) -> None:
    if not drafts:
        raise MonolaneError("--acceptance needs the kernel and a learned drafter: an MTP head, or a --draft-model")
    if not 1 <= acceptance <= drafts + 1:
        raise MonolaneError(f"with {drafts} drafts, --acceptance must be from 1 to {drafts + 1}, not {acceptance:g}")
