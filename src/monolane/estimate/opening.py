"""From a shape's name, a config file, a folder or a name on the Hub to a `Workload`. Only the config is read."""

import os
from dataclasses import replace
from pathlib import Path

from monolane.bench.shapes import SHAPES, shape_folder
from monolane.checkpoint.folder import Checkpoint
from monolane.checkpoint.location import locate_config
from monolane.errors import MonolaneError
from monolane.estimate.described import Described
from monolane.estimate.imagined import Imagined
from monolane.weights.formats import Kind

Workload = Described | Imagined
"""A model to estimate. `Described` says what their members mean."""


def open_workload(name: str, gpus: int = 1, quantization: Kind | None = None, fp8_cache: bool = False) -> Described:
    if "/" in name or name.endswith(".json") or os.path.lexists(name):
        return _read(name, locate_config(name), gpus, quantization, fp8_cache)
    if name not in SHAPES:
        raise MonolaneError(f"{name!r} is neither a file, a folder nor one of these shapes: {', '.join(SHAPES)}")
    with shape_folder(name, positions=0) as folder:
        return _read(name, folder / "config.json", gpus, quantization, fp8_cache)


def _read(name: str, path: Path, gpus: int, quantization: Kind | None, fp8_cache: bool) -> Described:
    try:
        checkpoint = replace(Checkpoint.open(path, random_weights=True), name=name, fp8_cache=fp8_cache)
        checkpoint = checkpoint.quantized(quantization) if quantization else checkpoint
        return Described.of(name, gpus, checkpoint)
    except MonolaneError as error:  # there may be many models, so say which
        if name in str(error):
            raise
        raise MonolaneError(f"{name}: {error}") from error
