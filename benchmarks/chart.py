"""Draws the README's chart from a results file: python benchmarks/chart.py [RESULTS] [PICTURE]"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

HERE = Path(__file__).parent
# The shape, and how its precision starts.
SHOWN = (
    ("Laneformer-2B", "int4"),
    ("Laneformer-2B", "fp8"),
    ("Llama-3.2-1B", "bfloat16"),
    ("Laneformer-2B", "bfloat16"),
    ("gpt-oss-20b", ""),
    ("Qwen3-Coder-30B-A3B-FP8", ""),
    ("Qwen3-Coder-Next-FP8", ""),
    ("gpt-oss-120b", ""),
    ("Qwen3-8B", "bfloat16"),
)
_FORMATS = {"mxfp4": "MXFP4 experts", "fp8": "FP8", "int4": "INT4", "bfloat16": "BF16"}


def label(model: str, precision: str) -> str:
    return f"{model.removesuffix('-FP8')}, {next(name for key, name in _FORMATS.items() if key in precision)}"


def main(results: str | Path = HERE / "results" / "h200.jsonl", picture: str | Path = "docs/speed.png") -> None:
    rows = [row for row in map(json.loads, Path(results).read_text().splitlines()) if row["context"] == 128]
    shown = [
        row for shape, kind in SHOWN for row in rows if row["model"] == shape and row["precision"].startswith(kind)
    ]
    names = [label(row["model"], row["precision"]) for row in shown]
    speeds = [row["decode_tokens_per_s"] for row in shown]
    ceilings = [row["decode_tokens_per_s"] / row["mbu"] for row in shown]

    figure = Figure(figsize=(8, 4.1), layout="constrained")
    axes = figure.subplots()
    axes.barh(names, ceilings, 0.7, color="#dfe3e8", label="The limit: datasheet bandwidth / bytes a token")
    axes.barh(names, speeds, 0.7, color="#1f5fbf", label="Monolane, measured")
    for place, (speed, ceiling) in enumerate(zip(speeds, ceilings, strict=True)):
        axes.text(speed, place, f"{speed:,.0f} ", ha="right", va="center_baseline", color="white", fontweight="bold")
        axes.text(ceiling, place, f" {speed / ceiling:.0%}", va="center_baseline")
    axes.invert_yaxis()
    axes.set_xlabel("Tokens/s for one request")
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.margins(x=0.07)
    axes.legend(loc="lower right", frameon=False, reverse=True, fontsize=9)
    figure.suptitle(f"One {shown[0]['device']}: random weights, after 128 tokens, no speculation", fontsize=11)
    figure.savefig(picture, dpi=130, metadata={"Software": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
