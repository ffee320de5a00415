"""A table too large to convert, of which a token reads a few rows. It is held in the type in which it is stored."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Literal

import torch

from monolane.checkpoint.files import TensorFiles
from monolane.checkpoint.schemes import Schemes
from monolane.checkpoint.source import AS_STORED, RANDOM_CODES
from monolane.errors import MonolaneError
from monolane.weights.formats import NVFP4_BLOCK

TableCoding = Literal["fp8", "nvfp4"]
_CODINGS: dict[str, TableCoding] = {"F8_E4M3": "fp8", "U8": "nvfp4"}
_CONFIG_TYPES: dict[str, TableCoding] = {"float8_e4m3fn": "fp8", "nvfp4": "nvfp4"}

Parts = tuple[tuple[str, tuple[int, int]], ...]
"""The names and shapes of tensors that have a table's rows in turn."""


@dataclass(frozen=True)
class StoredTable:
    """A value is the stored one times `factor`. NVFP4 has two to a byte, and multiplies by an E4M3 for each 16 too."""

    coding: TableCoding | None
    values: Parts
    scales: Parts = ()
    factor: float = 1.0
    factor_name: str | None = None  # of the tensor that the factor was read from


def find_table(files: TensorFiles, module: str, rows: int, columns: int) -> StoredTable:
    """It is one tensor, or `shard_0`, `shard_1` and so on."""
    numbered = (f"{module}.shard_{number}" for number in count())
    parts = list(takewhile(lambda part: f"{part}.weight" in files.names, numbered)) or [module]
    stored_type = files.type_of(f"{parts[0]}.weight")
    coding = _CODINGS.get(stored_type)
    heights = {part: math.prod(files.shape_of(f"{part}.weight")[:1]) for part in parts}
    if sum(heights.values()) != rows:
        raise MonolaneError(
            f"the {len(parts)} tensors of {module} have {sum(heights.values()):,} rows, but the config implies {rows:,}"
        )

    def tensors(role: str, width: int, stored_as: str) -> Parts:
        for part, height in heights.items():
            files.check(f"{part}.{role}", (height, width), (stored_as,))
        return tuple((f"{AS_STORED}{part}.{role}", (height, width)) for part, height in heights.items())

    if coding == "nvfp4":
        scales = tensors("weight_scale", columns // NVFP4_BLOCK, "F8_E4M3")
        values, factor_name = tensors("weight", columns // 2, "U8"), f"{module}.weight_scale_2"
        return StoredTable(coding, values, scales, _factor(files, factor_name), factor_name)
    if coding == "fp8":
        factor = _factor(files, factor_name := f"{module}.weight_scale")
        return StoredTable(coding, tensors("weight", columns, stored_type), (), factor, factor_name)
    return StoredTable(None, tensors("weight", columns, stored_type))


def listed_coding(names: Collection[str], module: str) -> TableCoding | None:
    """From the names in a checkpoint's index: each coding has its own name for the table's factor."""
    in_layers = module[module.index("layers.") :]  # what comes before depends on whether there is a vision tower
    found = {name.rpartition(".")[2] for name in names if name.rpartition(".")[0].endswith(in_layers)}
    return "nvfp4" if "weight_scale_2" in found else "fp8" if "weight_scale" in found else None


def configured_coding(schemes: Schemes | None, stated_type: object, module: str) -> TableCoding | None:
    """As far as the config tells. Only `quant_method: fp8` covers a table without naming it."""
    scheme = schemes.expected(module, by_name=schemes.method != "fp8") if schemes else None
    by_scheme = next((each for each in _CODINGS.values() if scheme and scheme.kind == each), None)
    return _CONFIG_TYPES.get(str(stated_type)) or by_scheme


def random_table(coding: TableCoding | None, module: str, rows: int, columns: int) -> StoredTable:
    """The tensors that random weights have for it."""
    if coding != "nvfp4":
        return StoredTable(coding, ((f"{module}.weight", (rows, columns)),))
    codes, scales = (
        (f"{module}.{RANDOM_CODES}", (rows, columns // 2)),
        (f"{module}.weight_scale", (rows, columns // NVFP4_BLOCK)),
    )
    return StoredTable(coding, (codes,), (scales,), factor=1 / 3)  # E2M1's codes deviate by about 3


def _factor(files: TensorFiles, name: str) -> float:
    values = files.read(name, (), torch.device("cpu")).float()
    if values.numel() != 1 or not 0 < values.item() < math.inf:
        raise MonolaneError(f"tensor {name} must be one positive number, the scale of the whole table")
    return float(values.item())
