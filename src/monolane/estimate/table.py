"""Estimates as text."""

from collections.abc import Iterator, Sequence
from pathlib import PurePath

from monolane.estimate.forecast import JOB_TOKENS, Estimate, hardware_notes
from monolane.kernel.cards import Card

_COLUMNS = (
    ("", "model"),
    ("weights", "GB/token"),
    ("all", "GB/token"),
    ("needs", "GB/GPU"),
    ("", "fits"),
    ("longest", "context"),
    ("ceiling", "tokens/s"),
    ("expected", "tokens/s"),
    ("", "MBU"),
    (f"{JOB_TOKENS:,}", "tokens"),
)
_UNKNOWN = "n/a"


def table(estimates: Sequence[Estimate], card: Card, mbu: float | None) -> Iterator[str]:
    """The lines for estimates that share their hardware and context."""
    gpus, context = estimates[0].gpus, estimates[0].context
    memory = "" if card.free_bytes is None else f" and {card.free_bytes / 1e9:,.1f} GB"
    hardware = f"{gpus} x {card.name}, {'each ' if gpus > 1 else ''}with {card.bandwidth_bytes_per_s / 1e12:g} TB/s"
    yield f"One request after {context:,} tokens on {hardware}{memory}{'' if mbu is None else ', at a given MBU'}"
    rows = [*zip(*_COLUMNS, strict=True), *map(_cells, estimates)]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        yield "  ".join([name.ljust(first), *map(str.rjust, cells, widths)])
    if reasons := hardware_notes(card, gpus, mbu):
        yield f"* A projection: {'; '.join(reasons)}."
    elif any(estimate.projection for estimate in estimates):
        yield "* A projection."
    for estimate in estimates:
        if notes := [note for note in estimate.notes if note not in reasons]:
            yield f"{short_name(estimate.model)}: {'; '.join(notes)}."


def short_name(name: str) -> str:
    """For a table or a picture: a path's last telling piece."""
    path = PurePath(name)
    return (path.parent if path.name == "config.json" else path).name.removesuffix(".json") or name


def _cells(estimate: Estimate) -> tuple[str, ...]:
    memory_gb = estimate.memory_bytes and estimate.memory_bytes / 1e9
    return (
        short_name(estimate.model) + ("*" if estimate.projection else ""),
        _figure(estimate.weight_bytes_per_token / 1e9, ",.3f"),
        _figure(estimate.bytes_per_token / 1e9, ",.3f"),
        _figure(memory_gb, ",.1f"),
        {True: "yes", False: "no", None: _UNKNOWN}[estimate.fits],
        _figure(estimate.max_context, ","),
        _speed(estimate.ceiling_tokens_per_s),
        _speed(estimate.expected_tokens_per_s),
        _figure(estimate.mbu, ".1%"),
        _UNKNOWN if estimate.job_s is None else f"{estimate.job_s:,.1f} s",
    )


def _speed(tokens_per_s: float | None) -> str:
    return _figure(tokens_per_s, ",.0f" if (tokens_per_s or 0) >= 10 else ".2g")


def _figure(value: float | None, style: str) -> str:
    return _UNKNOWN if value is None else format(value, style)
