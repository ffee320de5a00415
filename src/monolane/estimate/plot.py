"""A picture of each model's expected speed on every card."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

from monolane.errors import MonolaneError
from monolane.estimate.forecast import forecast, hardware_notes
from monolane.estimate.opening import Workload
from monolane.estimate.table import short_name
from monolane.kernel.cards import CARDS, Card

_FORMATS = ("png", "svg", "pdf")
_MARKERS = "os^Dv<P"
_ROW_INCHES = 0.5
_ROW_FILL = 0.6  # of its height, over which a row's cards are spread so that equal speeds do not hide each other


def check_plot(path: Path) -> None:
    """Raises what `write_plot` is sure to raise, before any model is read."""
    if path.suffix[1:].lower() not in _FORMATS:
        raise MonolaneError(f"the name of the --plot file must end in .{', .'.join(_FORMATS)}, which {path} does not")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise MonolaneError("--plot needs matplotlib: pip install 'monolane[plot]'") from None


def write_plot(path: Path, workloads: Sequence[Workload], chosen: Card, context: int, mbu: float | None) -> None:
    """A row for each model, and in it a line for each card, from the expected speed to the ceiling."""
    from matplotlib.figure import Figure  # without pyplot, so that no window system is needed
    from matplotlib.lines import Line2D
    from matplotlib.ticker import LogLocator, NullFormatter

    cards = sorted({card.name: card for card in (*CARDS.values(), chosen)}.values(), key=_bandwidth)
    gpus, handles, figures = workloads[0].gpus, [], []
    figure = Figure(figsize=(10, 2.8 + _ROW_INCHES * len(workloads)), layout="constrained")
    axes = figure.subplots()
    for index, (card, marker) in enumerate(zip(cards, cycle(_MARKERS))):
        colour, offset = f"C{index}", _ROW_FILL * (index / (len(cards) - 1) - 0.5)
        for row, workload in enumerate(workloads):
            estimate, y = forecast(workload, card, context, mbu), row + offset
            expected, ceiling = estimate.expected_tokens_per_s, estimate.ceiling_tokens_per_s
            axes.plot([expected or ceiling, ceiling], [y, y], color=colour, linewidth=0.8, marker="|", markersize=4)
            if expected is not None:
                face = "white" if estimate.fits is False else colour
                axes.plot(expected, y, marker, color=colour, markerfacecolor=face, markersize=6, zorder=3)
            if card == chosen:
                figures.append("n/a" if expected is None else f"{expected:,.0f}")
        mark = "*" if hardware_notes(card, gpus, mbu) else ""
        label = f"{card.name}{mark}, {_bandwidth(card) / 1e12:g} TB/s{' (announced)' if card.announced else ''}"
        handles.append(Line2D([], [], color=colour, marker=marker, linestyle="", label=label))

    names = [short_name(each.name) + ("*" if each.caveat else "") for each in workloads]
    axes.set_yticks(range(len(workloads)), names, parse_math=False)
    beside = axes.secondary_yaxis("right")
    beside.set_ticks(range(len(workloads)), figures)
    beside.set_ylabel(f"Expected: {chosen.name}")
    axes.set_ylim(len(workloads) - 0.5, -0.5)
    for row in range(0, len(workloads), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="0.95", zorder=0)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(axis="x", color="0.85")
    axes.set_xlabel("Tokens/s: expected, with a line to the ceiling. Hollow: does not fit. *Projection.")
    basis = "" if mbu is None else f", at an MBU of {mbu:.1%}"
    axes.set_title(f"One request on {gpus} GPU{'s' if gpus > 1 else ''}, after {context:,} tokens{basis}")
    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
    try:
        figure.savefig(path, dpi=120)
    except OSError as error:
        raise MonolaneError(f"cannot write {path}: {error.strerror}") from error


def _bandwidth(card: Card) -> float:
    return card.bandwidth_bytes_per_s
