"""The time of one exchange inside a GPU that has bulk copies, with memory idle and under the stream of weights.

With one rank, every SM gets a vector from all. With more, ranks that are groups of SMs do an all-reduce.
The stream never pauses here. It has the pace of the shape in BF16, which saturates memory, and then that of INT4.

python benchmarks/exchanges.py [SHAPE]
"""

import json
import sys
import time
from itertools import product
from pathlib import Path
from statistics import median

import torch

from monolane.bench.shapes import shape_folder
from monolane.checkpoint.folder import Checkpoint
from monolane.kernel import abi
from monolane.kernel.gpu import Gpu
from monolane.kernel.launch import Kernel
from monolane.kernel.machine import Machine
from monolane.kernel.pace import choose_pace
from monolane.kernel.plan import Plan
from monolane.kernel.source import prologue
from monolane.models import Model, describe
from monolane.peers import ALONE


def exchange_us(
    machine: Machine, model: Model, ranks: int, rounds: int = 20_000, repeats: int = 5, stream_bytes: int = 2 << 30
) -> dict[str, float]:
    """From the difference between a long launch and one of a single round, so that launching does not count."""
    info, plan = machine.info, Plan.of(model, torch.bfloat16, machine.info.target, ranks)
    source = f"{prologue(plan)}constexpr unsigned long long STREAM_BYTES = {stream_bytes};\n"
    kernel = Kernel(machine, plan, source + Path(__file__).with_suffix(".cuh").read_text(), ALONE)
    weights = torch.randint(256, (stream_bytes,), dtype=torch.uint8, device=info.device)
    rows = torch.arange(model.head.hidden, device=info.device)
    expected = rows.repeat(plan.local_shards, 1) + (plan.local_shards - 1) / 2

    def seconds(count: int, streaming: bool) -> float:
        results = torch.zeros_like(expected)
        arguments = kernel.next_arguments()
        arguments.weights = weights.data_ptr() if streaming else None
        arguments.pace = choose_pace(plan, info.bandwidth_bytes_per_s, [0])
        arguments.job_count, arguments.jobs = 1, (abi.Job(logits=results.data_ptr(), max_tokens=count),)
        start_s = time.perf_counter()
        ended = kernel.launcher(arguments)
        while not ended():
            time.sleep(0)
        time_s = time.perf_counter() - start_s
        assert torch.equal(results, expected), "every SM has received what was sent"
        return time_s

    def each_us(streaming: bool) -> float:
        return median((seconds(1 + rounds, streaming) - seconds(1, streaming)) / rounds * 1e6 for _ in range(repeats))

    return {"idle_us": each_us(streaming=False), "under_the_stream_us": each_us(streaming=True)}


def main(shape: str = "Dense-2B") -> None:
    with shape_folder(shape, 128) as folder:
        checkpoint = Checkpoint.open(folder, random_weights=True)
        models = {"bfloat16": describe(checkpoint), "int4": describe(checkpoint.quantized("int4"))}
    gpu = Gpu()
    for (precision, model), ranks in product(models.items(), (1, 2, 4, 8)):
        values = checkpoint.config.hidden_size
        conditions = {"device": gpu.info.name, "paced_as": precision, "values": values, "ranks": ranks}
        print(json.dumps(conditions | exchange_us(gpu, model, ranks)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
