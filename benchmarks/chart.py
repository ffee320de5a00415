"""Draws the README's chart from side_by_side.py's records: python benchmarks/chart.py [RESULTS] [PICTURE]

RESULTS is one run's file, or a folder of them. Each pair of bars then comes from the run in which vLLM did best.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

RESULTS = Path(__file__).parent / "results" / "side_by_side"
# A panel's cell, the key of its figure, and its title.
PANELS = (
    ("agent:32768", "turn_ms", "An agent's turn, ms (lower is better)\n32K cached, 800 new, 500 out"),
    ("decode:128", "tokens_per_s", "One request, tokens/s\nafter 128 tokens"),
    ("cold:8192", "ttft_ms", "First token, ms (lower is better)\n8K tokens, none cached"),
    ("total:32", "tokens_per_s", "32 requests, tokens/s in all\n128 in, 256 out"),
)
COLOURS = {"monolane": "#1f5fbf", "vllm": "#a9b1bc"}
BAR = 0.38  # of the distance between two models


Row = dict[str, Any]


def best_for_vllm(runs: list[list[Row]]) -> list[Row]:
    """Takes each cell whole from one run, so that both engines had the same card."""
    if len(cards := {row["device"] for run in runs for row in run}) > 1:
        sys.exit(f"a chart is of one kind of card, and these records are of {' and '.join(sorted(cards))}")
    cells: dict[tuple[str, str], dict[int, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for number, run in enumerate(runs):
        for row in run:
            cells[row["model"], row.get("cell", "")][number].append(row)
    return [row for by_run in cells.values() for row in max(by_run.values(), key=_preference)]


def _preference(rows: list[Row]) -> tuple[int, float]:
    """Ranks one run's rows of a cell: higher if it timed both engines, and then if its vLLM was faster."""
    vllm = next((row for row in rows if row["engine"] == "vllm"), {})
    speed = vllm.get("tokens_per_s", 0) - vllm.get("ttft_ms", 0) - vllm.get("turn_ms", 0)  # a row has one of them
    return len({row["engine"] for row in rows}), speed


def draw(rows: list[Row]) -> Figure:
    models = list(dict.fromkeys(row["model"] for row in rows))
    version = next(row["vllm"] for row in rows if "vllm" in row)
    names = {"monolane": "Monolane", "vllm": f"vLLM {version}"}
    figure = Figure(figsize=(9, 2 + 1.05 * len(models)), layout="constrained")
    for axes, (cell, key, title) in zip(figure.subplots(2, 2, sharey=True).flat, PANELS, strict=True):
        for place, (engine, colour) in enumerate(COLOURS.items()):
            found = {row["model"]: row[key] for row in rows if (row["engine"], row.get("cell")) == (engine, cell)}
            heights = [models.index(model) + (place - 0.5) * BAR for model in found]
            bars = axes.barh(heights, list(found.values()), BAR, color=colour, label=names[engine])
            axes.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=9)
        measured = {row["model"] for row in rows if row.get("cell") == cell}
        for model in set(models) - measured:
            axes.text(0, models.index(model), " not measured", va="center", fontsize=9, color="#5c6470")
        axes.set_title(title, loc="left", fontsize=10)
        axes.set_yticks(range(len(models)), [Path(model).name.removesuffix(".json") for model in models])
        axes.set_ylim(len(models) - 0.5, -0.5)
        axes.set_xticks([])
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.margins(x=0.16)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(f"One {rows[0]['device']}, random weights, no drafts", fontsize=11)
    return figure


def main(results: str | Path = RESULTS, picture: str | Path = "docs/speed.png") -> None:
    files = sorted(Path(results).glob("*.jsonl")) if Path(results).is_dir() else [Path(results)]
    runs = [[json.loads(line) for line in file.read_text().splitlines()] for file in files]
    draw(best_for_vllm(runs)).savefig(picture, dpi=130, metadata={"Software": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
