"""`monolane check`: are this backend's logits right, on this card and for this checkpoint?"""

import math
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from monolane.cli.options import AsJson, EngineFlags, ModelName, RandomWeights, grouped
from monolane.cli.terminal import aside, dtype_name, kv_cache_dtype, precision, print_json
from monolane.errors import MonolaneError

if TYPE_CHECKING:
    from monolane.check.compare import Comparison
    from monolane.check.compare_drafts import DraftComparison

# Of each of the two answers in which a drafter is compared. Every draft's logits are kept, so they must be short.
_LEAST_DRAFT_POSITIONS, _MOST_DRAFT_POSITIONS = 3, 64
_LEAST_CACHED_CONTEXT = 384  # on a GPU. The simulator's chunks, and so its shortest cached prompts, are shorter
_RANDOM_LAYERS = 4  # a deep random network amplifies rounding until right and wrong logits are equally far off


@grouped
def check(
    model: ModelName,
    engine: EngineFlags,
    random_weights: RandomWeights = False,
    context: Annotated[int, typer.Option(min=1, help="The tokens that come before the compared positions.")] = 128,
    positions: Annotated[int, typer.Option(min=1, help="How many positions go through the decode path.")] = 256,
    as_json: AsJson = False,
) -> None:
    """Compare the backend's logits, and a drafter's, with their references, and fail on a mismatch."""
    from monolane.bench.measure import sample_tokens
    from monolane.bench.subject import most_drafts, open_pipeline
    from monolane.check import compare
    from monolane.check.compare_drafts import check_drafts, two_turns
    from monolane.check.drafts import require_dflash

    options, length = engine.options(), context + positions
    shape: dict[str, Any] = {"random_weights": random_weights, "max_layers": _RANDOM_LAYERS}
    drafts = most_drafts(model, length, options, **shape)
    if drafts and options.draft_model is not None:
        require_dflash()
    turn = min(positions // 2, _MOST_DRAFT_POSITIONS)
    if drafts and turn < _LEAST_DRAFT_POSITIONS:
        raise MonolaneError(f"a drafter's check needs --positions of at least {2 * _LEAST_DRAFT_POSITIONS}")
    # A model with recurrent state caches only a prompt of some length, and the second turn must start from the cache.
    turns_length = max(context, _LEAST_CACHED_CONTEXT if drafts and engine.backend != "sim" else 0) + 2 * turn
    pipeline = open_pipeline(model, max(length, turns_length), options, prefix_cache=drafts > 0, **shape)
    checkpoint, layers = pipeline.checkpoint, pipeline.checkpoint.config.num_hidden_layers
    if random_weights:
        aside.print(f"Random weights, cut to at most {_RANDOM_LAYERS} layers: more would amplify rounding too far.")
    with aside.status(f"Comparing {positions:,} positions"):
        tokens = sample_tokens(pipeline, length)
        result = compare.check(checkpoint, pipeline.engine, tokens, positions)
    drafted: list[DraftComparison] = []
    if drafts:
        with aside.status("Comparing the drafter"):
            turns = two_turns(sample_tokens(pipeline, turns_length), turn, drafts)
            drafted = check_drafts(checkpoint, pipeline.draft, pipeline.engine, turns)
    elif options.draft_model is not None or options.speculate == "mtp":
        aside.print(f"The {pipeline.info.name} backend makes no drafts, so the drafter is not checked.")

    yardstick = dtype_name(compare.yardstick_dtype(pipeline.engine.backend.dtype, checkpoint.stored_dtype))
    if as_json:
        print_json(
            {
                "model": model,
                "device": pipeline.info.device_name,
                "backend": pipeline.info.name,
                "tensor_parallel_size": pipeline.info.ranks,
                "precision": precision(pipeline),
                "kv_cache_dtype": kv_cache_dtype(pipeline),
                "random_weights": random_weights,
                "layers": layers,
                "context": context,
                "positions": positions,
                "reference_dtype": yardstick,
                **_figures(result),
                "drafter": pipeline.info.drafter if drafted else None,
                "drafts": [_figures(each) for each in drafted],
                "passed": all(each.passed for each in (result, *drafted)),
            }
        )
    else:
        verdict = "PASS" if result.passed else "FAIL"
        cache = ", an FP8 KV cache on both sides" if checkpoint.fp8_cache else ""
        subject = f"{model}, {precision(pipeline)} weights{cache}, {pipeline.info}"
        print(f"{subject}: {positions:,} positions after {context:,} tokens")
        print(f"RMS logit error against transformers in float32: {result.error:.3g}")
        print(f"The same for transformers in {yardstick}: {result.reference_error:.3g}")
        print(f"Same likeliest token as float32: {result.top_agreement:.1%}")
        if result.near_ties or result.misrouted:
            print(f"Other choices than float32's: {result.near_ties:,} near-ties, {result.misrouted:,} wrong choices")
        print(f"{verdict}: the ratio is {result.ratio:.2f}, and {compare.MAX_ERROR_RATIO} is allowed", flush=True)
        for each in drafted:
            print(_draft_line(each, str(pipeline.info.drafter)), flush=True)
    if math.isnan(result.ratio):
        culprit = f"transformers in {yardstick}" if math.isfinite(result.error) else "the backend"
        raise MonolaneError(f"the logits of {culprit} cannot be compared: they are NaN, infinite or constant")
    if result.misrouted:
        raise MonolaneError(f"routers or indexers made {result.misrouted:,} choices that rounding does not explain")
    if not result.passed:
        raise MonolaneError(f"the logit error is {result.ratio:.2f} times that of transformers in {yardstick}")
    for each in drafted:
        if not each.passed:
            raise MonolaneError(f"the drafter differs from its reference: {_draft_findings(each)}")


def _figures(result: "Comparison") -> dict[str, Any]:
    figures = {**asdict(result), "ratio": result.ratio}
    return {name: value if math.isfinite(value) else None for name, value in figures.items()} | {
        "passed": result.passed
    }


def _draft_line(result: "DraftComparison", drafter: str) -> str:
    start = f"after {result.cached_tokens:,} cached tokens" if result.cached_tokens else "with nothing cached"
    verdict = "PASS" if result.passed else "FAIL"
    return f"{verdict}: {result.drafts:,} drafts by {drafter} {start}: {_draft_findings(result)}"


def _draft_findings(result: "DraftComparison") -> str:
    wrong = {"wrong picks": result.mispicked, "wrong choices of experts or entries": result.misrouted}
    return f"the ratio is {result.ratio:.2f}" + "".join(f", {count:,} {what}" for what, count in wrong.items() if count)
