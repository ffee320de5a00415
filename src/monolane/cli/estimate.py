"""`monolane estimate`: how fast a model would run on which hardware."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from monolane.cli.options import AsJson, EngineFlags
from monolane.cli.terminal import print_json
from monolane.errors import MonolaneError

if TYPE_CHECKING:
    from monolane.kernel.cards import Card

_DEFAULT_GPU = "h200"
_DEFAULT_BITS = 16
_NODE_SIZES = (1, 2, 4, 8)


def estimate(
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="MODEL", help="Names on the Hub, folders, config files or the names of shapes."),
    ] = None,
    gpu: Annotated[
        str | None, typer.Option(metavar="NAME", help="h100, h200 (if unset), b200, mi300x, rubin or mi450.")
    ] = None,
    gpus: Annotated[int, typer.Option(metavar="N", help="1, 2, 4 or 8, with tensor parallelism.")] = 1,
    bandwidth: Annotated[float | None, typer.Option(metavar="TB/S", help="Of each GPU, for any other card.")] = None,
    memory_gb: Annotated[float | None, typer.Option(metavar="GB", help="What is free on each GPU.")] = None,
    context: Annotated[int, typer.Option(metavar="N", help="The tokens that are already in the context.")] = 0,
    quantization: Annotated[
        str | None, typer.Option(metavar="KIND", help="fp8, int4 or nvfp4: as if quantised while loading.")
    ] = None,
    kv_cache_dtype: Annotated[
        str | None, typer.Option(metavar="TYPE", help="auto, or fp8: keys and values in 8 bits.")
    ] = None,
    mbu: Annotated[
        float | None, typer.Option(metavar="SHARE", help="Expect this share of the ceiling, in place of our fit.")
    ] = None,
    params: Annotated[
        float | None, typer.Option(metavar="N", help="Add a dense model of so many weights, such as 2e9.")
    ] = None,
    bits: Annotated[float | None, typer.Option(metavar="N", help="For each weight of --params. 16 if unset.")] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the models on every card: .png, .svg or .pdf.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Say from the config alone whether a model fits and how fast it would decode. Needs no GPU and no weights."""
    if not models and params is None:
        raise MonolaneError("name a MODEL, or give --params")
    if bits is not None and params is None:
        raise MonolaneError("--bits needs --params; for a MODEL there is --quantization")
    if quantization is not None and not models:
        raise MonolaneError("--quantization needs a MODEL; for --params there is --bits")
    if gpus not in _NODE_SIZES:
        raise MonolaneError(f"--gpus must be one of {', '.join(map(str, _NODE_SIZES))}, not {gpus}")
    # The limits are wide, and are there to catch another unit.
    _require("--bandwidth", bandwidth, 1e-3, 100, "TB/s")
    _require("--memory-gb", memory_gb, 1e-3, 10_000, "GB")
    _require("--context", context, 0, 10**9, "tokens")
    _require("--mbu", mbu, 1e-3, 1, "a share")
    _require("--params", params, 10**6, 10**14, "a count such as 2e9")
    _require("--bits", bits, 1, 32, "bits")

    from monolane.estimate.forecast import forecast
    from monolane.estimate.imagined import Imagined
    from monolane.estimate.opening import Workload, open_workload
    from monolane.estimate.plot import check_plot, write_plot
    from monolane.estimate.table import table

    card = _card(gpu, bandwidth, memory_gb)
    options = EngineFlags(quantization=quantization, kv_cache_dtype=kv_cache_dtype).options()
    if plot is not None:
        check_plot(plot)
    workloads: list[Workload] = [
        open_workload(name, gpus, options.quantization, options.kv_cache_dtype == "fp8") for name in models or ()
    ]
    if params is not None:
        workloads.append(Imagined(params, bits or _DEFAULT_BITS, gpus))
    estimates = [forecast(workload, card, context, mbu) for workload in workloads]
    if as_json:
        for each in estimates:
            print_json(asdict(each))
    else:
        print("\n".join(table(estimates, card, mbu)), flush=True)
    if plot is not None:
        write_plot(plot.expanduser(), workloads, card, context, mbu)


def _require(flag: str, value: float | None, least: float, most: float, unit: str) -> None:
    if value is not None and not least <= value <= most:
        raise MonolaneError(f"{flag} must be from {least:g} to {most:g} ({unit}), not {value}")


def _card(gpu: str | None, bandwidth: float | None, memory_gb: float | None) -> "Card":
    """A bandwidth alone stands for a card of its own. Beside `gpu` it replaces that card's, as a memory does."""
    from monolane.kernel.cards import CARDS, Card

    card = CARDS.get(_DEFAULT_GPU if gpu is None else gpu.lower())
    if card is None:
        raise MonolaneError(f"--gpu must be one of {', '.join(CARDS)}, not {gpu!r}; --bandwidth describes any other")
    if bandwidth is not None:
        card = replace(card if gpu else Card("other card", 0, None), bandwidth_bytes_per_s=bandwidth * 1e12)
    return card if memory_gb is None else replace(card, free_bytes=round(memory_gb * 1e9))
