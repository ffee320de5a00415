"""The arguments and the results file of a script that times a `Workload`."""

import argparse
import json
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from monolane.bench.conditions import conditions


def add_arguments(parser: argparse.ArgumentParser, cells: str, kinds: tuple[str, ...]) -> None:
    parser.add_argument("--cells", type=partial(_cells, kinds), default=cells, help="%(default)s if unset")
    parser.add_argument("--repeats", type=_positive, default=3, help="samples after the first")
    parser.add_argument("--out", type=Path, help="a file to add the lines to")
    parser.add_argument("--commit", help="to record, where the tree is no git checkout")


def option(text: str) -> tuple[str, Any]:
    """An engine's keyword argument. Its value is JSON, or else a string."""
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("an option is NAME=VALUE")
    with suppress(ValueError):
        return name, json.loads(value)
    return name, value


def _cells(kinds: tuple[str, ...], text: str) -> list[tuple[str, int]]:
    cells = [cell.strip().partition(":") for cell in text.split(",")]
    if not all(kind in kinds and size.isdecimal() and int(size) for kind, _, size in cells):
        raise argparse.ArgumentTypeError(f"each cell is KIND:N, and the kinds are {', '.join(kinds)}")
    return [(kind, int(size)) for kind, _, size in cells]


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


class Recorder:
    """Prints each row as a line of JSON, with its conditions, and adds it to `out` at once so that none is lost."""

    def __init__(self, out: Path | None, checkout: Path, commit: str | None) -> None:
        self._out = out
        device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
        self._conditions = {"device": device} | conditions(checkout, commit)

    def add(self, row: dict[str, Any]) -> None:
        """What the row itself says of a condition stands."""
        line = json.dumps(row | {name: value for name, value in self._conditions.items() if name not in row})
        print(line, flush=True)
        if self._out:
            self._out.parent.mkdir(parents=True, exist_ok=True)
            with self._out.open("a") as file:
                print(line, file=file)
