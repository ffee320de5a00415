"""`monolane check`: are this backend's logits right, on this card and for this checkpoint?"""

import math
from dataclasses import asdict
from typing import Annotated

import typer

from monolane.cli.options import AsJson, EngineFlags, ModelName, RandomWeights, grouped
from monolane.cli.terminal import aside, dtype_name, precision, print_json
from monolane.errors import MonolaneError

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
    """Compare the backend's logits with transformers', and fail on a mismatch."""
    from monolane.bench.measure import sample_tokens
    from monolane.bench.subject import open_pipeline
    from monolane.check import compare

    length = context + positions
    pipeline = open_pipeline(model, length, engine.options(), random_weights=random_weights, max_layers=_RANDOM_LAYERS)
    checkpoint, layers = pipeline.checkpoint, pipeline.checkpoint.config.num_hidden_layers
    if random_weights:
        aside.print(f"Random weights, cut to at most {_RANDOM_LAYERS} layers: more would amplify rounding too far.")
    with aside.status(f"Comparing {positions:,} positions"):
        result = compare.check(checkpoint, pipeline.engine, sample_tokens(pipeline, length), positions)

    yardstick = dtype_name(compare.yardstick_dtype(pipeline.engine.backend.dtype, checkpoint.stored_dtype))
    if as_json:
        figures = {**asdict(result), "ratio": result.ratio}
        print_json(
            {
                "model": model,
                "device": pipeline.info.device_name,
                "backend": pipeline.info.name,
                "tensor_parallel_size": pipeline.info.ranks,
                "precision": precision(pipeline),
                "random_weights": random_weights,
                "layers": layers,
                "context": context,
                "positions": positions,
                "reference_dtype": yardstick,
                **{name: value if math.isfinite(value) else None for name, value in figures.items()},
                "passed": result.passed,
            }
        )
    else:
        verdict = "PASS" if result.passed else "FAIL"
        subject = f"{model}, {precision(pipeline)} weights, {pipeline.info}"
        print(f"{subject}: {positions:,} positions after {context:,} tokens")
        print(f"RMS logit error against transformers in float32: {result.error:.3g}")
        print(f"The same for transformers in {yardstick}: {result.reference_error:.3g}")
        print(f"Same likeliest token as float32: {result.top_agreement:.1%}")
        if result.near_ties or result.misrouted:
            print(f"Other experts than float32's: {result.near_ties:,} near-ties, {result.misrouted:,} wrong choices")
        print(f"{verdict}: the ratio is {result.ratio:.2f}, and {compare.MAX_ERROR_RATIO} is allowed", flush=True)
    if math.isnan(result.ratio):
        culprit = f"transformers in {yardstick}" if math.isfinite(result.error) else "the backend"
        raise MonolaneError(f"the logits of {culprit} cannot be compared: they are NaN, infinite or constant")
    if result.misrouted:
        raise MonolaneError(f"the routers made {result.misrouted:,} choices that rounding does not explain")
    if not result.passed:
        raise MonolaneError(f"the logit error is {result.ratio:.2f} times that of transformers in {yardstick}")
