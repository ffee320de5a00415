"""What quantising while loading costs in perplexity: python benchmarks/perplexity.py MODEL TEXT_FILE..."""

import argparse
import math
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import Any, get_args

from monolane.backends.options import BackendOptions, Quantization
from monolane.llm.events import Started
from monolane.llm.pipeline import Pipeline
from monolane.llm.request import Completion, Turn
from monolane.sampling import SamplingParams


def perplexity(pipeline: Pipeline, text: str, tokens: int) -> float:
    """Over the text's first `tokens` tokens, each but the first predicted from all before it."""
    assert pipeline.tokenizer is not None
    prompt = Completion(prompt=pipeline.tokenizer.encode(text)[:tokens])
    started, *_ = pipeline.start(Turn(input=prompt, params=SamplingParams(max_tokens=1), prompt_logprobs=0))
    assert isinstance(started, Started)
    return math.exp(-fmean(token.logprobs[token.id] for token in started.prompt_logprobs or () if token.logprobs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--tokens", type=int, default=1024, help="from the start of each text")
    parser.add_argument("--dtype", default="auto", help="of the arithmetic; float32 is quickest on most CPUs")
    parser.add_argument(
        "--kv-cache-dtype", choices=["fp8"], help="measure that cache, in place of the weights' formats"
    )
    arguments = parser.parse_args()
    variants: dict[str, dict[str, Any]] = {"as stored": {}}
    if arguments.kv_cache_dtype:
        variants["as stored, with an FP8 KV cache"] = {"kv_cache_dtype": arguments.kv_cache_dtype}
    else:
        variants |= {kind: {"quantization": kind} for kind in get_args(Quantization)}
    print("| Weights |", *(f"{path.name} |" for path in arguments.texts), "Geometric mean | Change |")
    print("|---|" + "--:|" * (len(arguments.texts) + 2))
    means = []
    for name, variant in variants.items():
        options = BackendOptions(dtype=arguments.dtype, max_model_len=arguments.tokens + 1, **variant)
        with closing(Pipeline.open(arguments.model, options, prefix_cache=False)) as pipeline:
            each = [perplexity(pipeline, path.read_text("utf-8"), arguments.tokens) for path in arguments.texts]
        means.append(math.exp(fmean(map(math.log, each))))
        cells = (f"{value:.2f} |" for value in (*each, means[-1]))
        print(f"| {name} |", *cells, f"{means[-1] / means[0] - 1:+.1%} |", flush=True)


if __name__ == "__main__":
    main()
