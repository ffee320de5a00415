"""Sweeps the stream's pace on random weights, beside the one that kernel/pace.py chooses.

python benchmarks/pace.py "Llama-3.2-1B --quantization int4" gpt-oss-20b [--shares 0.8,0.9] [--out FILE]

Each run is a shape with any of the flags below, and gives a line of JSON: how long its average block streams, the share
of the datasheet's bandwidth that is chosen for that, and the tokens/s at that share and at each of the others.
"""

import argparse
import sys
from contextlib import closing
from pathlib import Path
from typing import Any, get_args
from unittest.mock import patch

from monolane.backends.options import BackendOptions, Quantization
from monolane.bench.measure import measure
from monolane.bench.recording import Recorder
from monolane.bench.subject import free_memory, open_pipeline
from monolane.kernel import pace
from monolane.models.model import Portion

SHARES = "0.7,0.75,0.8,0.85,0.875,0.9,0.925,0.95,0.975,1.1,2"  # the last is as good as no limit

RUN = argparse.ArgumentParser(prog="a run:", add_help=False)
RUN.add_argument("shape")
RUN.add_argument("--quantization", choices=get_args(Quantization))
RUN.add_argument("--backend", default="auto")
RUN.add_argument("--context", type=int, default=128)
RUN.add_argument("--tokens", type=int, default=64)
RUN.add_argument("--rank-of", type=int)


def sweep(run: argparse.Namespace, shares: list[float]) -> dict[str, Any]:
    options = BackendOptions(backend=run.backend, speculate="off", quantization=run.quantization)
    loading: dict[str, Any] = {"random_weights": True, "prefix_cache": True, "portion": Portion(rank_of=run.rank_of)}
    with closing(open_pipeline(run.shape, run.context + run.tokens, options, **loading)) as pipeline:

        def tokens_per_s() -> float:
            return round(measure(pipeline, run.context, run.tokens).decode_tokens_per_s, 1)

        with patch.object(pace, "share_for", wraps=pace.share_for) as asked:
            chosen = tokens_per_s()
        if not asked.call_args:
            sys.exit("the stream has no pace here: that needs the kernel, on a card with bulk copies and a datasheet")
        (block_us,) = asked.call_args.args
        swept = {}
        for share in shares:
            with patch.object(pace, "share_for", return_value=share):
                swept[share] = tokens_per_s()
    share = round(pace.share_for(block_us), 3)
    return {"block_us": round(block_us, 2), "share": share, "tokens_per_s": chosen, "swept": swept}


def main(arguments: list[str]) -> None:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, epilog=RUN.format_usage(), formatter_class=layout)
    parser.add_argument("runs", nargs="+", metavar="RUN")
    parser.add_argument("--shares", type=lambda text: list(map(float, text.split(","))), default=SHARES)
    parser.add_argument("--out", type=Path, help="a file to add the lines to")
    parser.add_argument("--commit", help="to record, where the tree is no git checkout")
    given = parser.parse_args(arguments)
    recorder = Recorder(given.out, Path(__file__).parent, given.commit)
    for run in [RUN.parse_args(text.split()) for text in given.runs]:
        recorder.add(vars(run) | {"random_weights": True} | sweep(run, given.shares))
        free_memory()


if __name__ == "__main__":
    main(sys.argv[1:])
