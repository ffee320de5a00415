"""From a shape's name, a config file, a folder or a name on the Hub to a `Workload`. Only the config is read."""

import os
from dataclasses import replace
from pathlib import Path

from monolane.bench.shapes import SHAPES, shape_folder
from monolane.checkpoint.folder import Checkpoint
from monolane.checkpoint.jsonfile import read_object
from monolane.checkpoint.location import locate_config
from monolane.errors import MonolaneError
from monolane.estimate import latent
from monolane.estimate.described import Described
from monolane.estimate.sketch import Sketch
from monolane.weights.formats import Kind

Workload = Described | Sketch
"""A model to estimate, whether the engine runs it or not. `Described` says what their members mean."""


def open_workload(name: str, gpus: int = 1, quantization: Kind | None = None, fp8_cache: bool = False) -> Workload:
    if "/" in name or name.endswith(".json") or os.path.lexists(name):
        return _read(name, locate_config(name), gpus, quantization, fp8_cache)
    if name not in SHAPES:
        raise MonolaneError(f"{name!r} is neither a file, a folder nor one of these shapes: {', '.join(SHAPES)}")
    with shape_folder(name, positions=0) as folder:
        return _read(name, folder / "config.json", gpus, quantization, fp8_cache)


def _read(name: str, path: Path, gpus: int, quantization: Kind | None, fp8_cache: bool) -> Workload:
    config = read_object(path)
    try:
        if str(config.get("model_type")) in latent.FAMILIES:
            if fp8_cache:
                raise MonolaneError("kv_cache_dtype=fp8 is not supported for this model: its cache has 16 bits only")
            return latent.sketch(name, gpus, config, path, quantization)
        checkpoint = replace(Checkpoint.open(path, random_weights=True), name=name, fp8_cache=fp8_cache)
        checkpoint = checkpoint.quantized(quantization) if quantization else checkpoint
        return Described.of(name, gpus, checkpoint)
    except MonolaneError as error:  # there may be many models, so say which
        if name in str(error):
            raise
        raise MonolaneError(f"{name}: {error}") from error
