"""The kernel of a card without bulk copies, timed on the card at hand: python benchmarks/other_cards.py [SHAPE...]"""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from unittest.mock import patch

from monolane.backends import BackendOptions
from monolane.bench.measure import measure
from monolane.bench.subject import open_pipeline
from monolane.errors import MonolaneError
from monolane.kernel.driver import target_of
from monolane.kernel.sim import SIMULATED, Simulator
from monolane.kernel.target import Target


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Those of a smaller card, under which the machine at hand runs that card's kernel."""

    sms: int = sys.maxsize
    shared_bytes: int = sys.maxsize
    bulk_copies: bool = True

    def on(self, target: Target) -> Target:
        return replace(
            target,
            sms=min(target.sms, self.sms),
            shared_bytes=min(target.shared_bytes, self.shared_bytes),
            bulk_copies=target.bulk_copies and self.bulk_copies,
        )


RTX_4090 = Limits(sms=128, shared_bytes=99 << 10, bulk_copies=False)
WAYS = {"as it is": Limits(), "plain loads": Limits(bulk_copies=False), "RTX 4090's limits": RTX_4090}


@contextmanager
def imposed(limits: Limits) -> Iterator[None]:
    """On the machines that this process opens inside the block. Other ranks know nothing of it."""
    with (
        patch("monolane.kernel.gpu.target_of", lambda device: limits.on(target_of(device))),
        patch("monolane.backends.Simulator", lambda: Simulator(target=limits.on(SIMULATED))),
    ):
        yield


def time_shape(shape: str, way: str, arguments: argparse.Namespace) -> dict[str, object]:
    options = BackendOptions(backend=arguments.backend, quantization=arguments.quantization, speculate="off")
    with imposed(WAYS[way]):
        pipeline = open_pipeline(shape, arguments.context + arguments.tokens, options, random_weights=True)
    with closing(pipeline):
        backend = pipeline.engine.backend
        if not hasattr(backend, "machine"):
            raise MonolaneError(f"the kernel does not run here: {backend.info}")
        speed = measure(pipeline, arguments.context, arguments.tokens)
        conditions = {"model": shape, "way": way, "device": backend.info.device_name, "tokens": arguments.tokens}
        target = asdict(backend.machine.info.target)
        return {**conditions, "quantization": arguments.quantization, **target, **asdict(speed)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "shapes", nargs="*", default=["Llama-3.2-1B", "Qwen3-8B"], help="as for `monolane bench --random-weights`"
    )
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--quantization")
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=256)
    arguments = parser.parse_args()
    try:
        for shape in arguments.shapes:
            for way in WAYS:
                print(json.dumps(time_shape(shape, way, arguments)), flush=True)
    except MonolaneError as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
