"""What `--prefill-dtype fp8` costs in perplexity: python benchmarks/fp8_prefill.py MODEL TEXT_FILE...

It is simulated, so it runs anywhere. The weights are quantised to FP8, the arithmetic is FP32, and in the second pass
each input of a block's matrices is rounded to E4M3 with a scale for each token, as `fused.rows.to_fp8` does.
"""

import argparse
import math
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

import torch
from perplexity import perplexity
from torch import Tensor

from monolane.backends.options import BackendOptions
from monolane.llm.pipeline import Pipeline
from monolane.weights.codes import FP8
from monolane.weights.matrix import PlainMatrix


@dataclass(frozen=True)
class WithRoundedInputs(PlainMatrix):
    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        scales = x.abs().amax(dim=1, keepdim=True) / torch.finfo(FP8).max
        return super().multiply((x / scales).to(FP8).float() * scales, bias)


def round_inputs(pipeline: Pipeline) -> None:
    network = pipeline.engine.backend.network
    for stage, weights in list(zip(network.model.stages, network.weights[0], strict=True))[1:-1]:
        for role in stage.formats:
            rows = torch.arange(stage.parameters[role].rows, device=network.device)
            weights.matrices[role] = WithRoundedInputs(weights.matrices[role].read(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--tokens", type=int, default=1024, help="from the start of each text")
    arguments = parser.parse_args()
    print("| Activations |", *(f"{path.name} |" for path in arguments.texts), "Geometric mean | Change |")
    print("|---|" + "--:|" * (len(arguments.texts) + 2))
    options = BackendOptions(backend="torch", dtype="float32", max_model_len=arguments.tokens + 1, quantization="fp8")
    with closing(Pipeline.open(arguments.model, options, prefix_cache=False)) as pipeline:
        first = math.nan
        for name in ("Not rounded", "FP8"):
            each = [perplexity(pipeline, path.read_text("utf-8"), arguments.tokens) for path in arguments.texts]
            mean = geometric_mean(each)
            first = mean if math.isnan(first) else first
            print(
                f"| {name} |", *(f"{value:.2f} |" for value in (*each, mean)), f"{mean / first - 1:+.1%} |", flush=True
            )
            round_inputs(pipeline)


if __name__ == "__main__":
    main()
