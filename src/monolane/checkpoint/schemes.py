"""A config's `quantization_config`: how its matrices are stored, or why we cannot run them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monolane.errors import MonolaneError
from monolane.weights.formats import GROUPS, Format, Kind

# Where tools have put it. `quantization` is MLX's, which is looked at only to be refused.
CONFIG_KEYS = ("quantization_config", "compression_config", "quantization")
_LINEAR = "Linear"  # as a target, every matrix that no other target names
_STORAGE: dict[Kind, tuple[str, ...]] = {"fp8": ("float-quantized", "naive-quantized"), "int4": ("pack-quantized",)}

_Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Scheme:
    """One scale serves a block of the matrix. None stands for all its rows, or all its columns."""

    kind: Kind
    block_rows: int | None
    block_columns: int | None
    zero_points: bool = False

    def format(self, columns: int) -> Format:
        """A scale that serves more than one of our groups is repeated in each."""
        return Format(self.kind, self.block_columns) if self.block_columns else Format.dividing(self.kind, columns)


@dataclass(frozen=True)
class Schemes:
    """Skip lists are not read: tools spell them in many ways, and the stored tensors show what was skipped."""

    method: str  # "fp8", "compressed-tensors", "awq" or "mxfp4", which has no targets: it is for the experts
    targets: Mapping[str, Scheme]

    def of(self, module: str) -> Scheme | None:
        """As in compressed-tensors, a module's name counts before a pattern, and a pattern before its class."""
        patterns = (target for target in sorted(self.targets) if target[:3] == "re:" and re.match(target[3:], module))
        return next((self.targets[target] for target in (module, *patterns, _LINEAR) if target in self.targets), None)


class _UnsupportedError(Exception):
    """Names a variant that we cannot run."""


def read_schemes(config: _Settings, path: Path) -> Schemes | None:
    """None if the checkpoint is not quantised."""
    found = next((config[key] for key in CONFIG_KEYS if config.get(key)), None)
    if found is None:
        return None
    try:
        settings = _object(found, "quantization_config")
        _refuse_extras(settings)
        match method := str(settings.get("quant_method")).lower():
            case "fp8":
                return Schemes(method, {_LINEAR: _block_fp8(settings)})
            case "awq":
                return Schemes(method, {_LINEAR: _awq(settings)})
            case "compressed-tensors":
                return Schemes(method, _compressed_tensors(settings))
            case "mxfp4" if config.get("model_type") == "gpt_oss":
                return Schemes(method, {})
        raise _UnsupportedError(
            f"quant_method={settings.get('quant_method')!r} (fp8, compressed-tensors and awq load; mxfp4 in gpt_oss)"
        )
    except _UnsupportedError as error:
        raise MonolaneError(f"unsupported quantisation in {path}: {error}") from None


def _refuse_extras(settings: _Settings) -> None:
    if settings.get("kv_cache_scheme"):
        raise _UnsupportedError("a quantised KV cache (kv_cache_scheme)")
    if settings.get("transform_config"):
        raise _UnsupportedError("transforms of the weights and activations (transform_config)")
    for key in ("sparsity_config", "moe_sparsity_config"):
        if settings.get(key) and _object(settings[key], key).get("format") != "dense":  # dense ones store their zeros
            raise _UnsupportedError(f"sparsity ({key})")


def _block_fp8(settings: _Settings) -> Scheme:
    _require(settings, "fmt", "e4m3")
    _refuse_embeddings(settings.get("modules_to_convert"))
    block = settings.get("weight_block_size")
    return Scheme("fp8", None, None) if block is None else Scheme("fp8", *_block(block, "weight_block_size"))


def _awq(settings: _Settings) -> Scheme:
    for key, value in (("bits", 4), ("version", "gemm"), ("format", "gemm"), ("zero_point", True)):
        _require(settings, key, value)
    if settings.get("backend") == "llm-awq":
        raise _UnsupportedError("backend='llm-awq' (only AWQ's GEMM layout loads)")
    if settings.get("desc_act"):
        raise _UnsupportedError("activation reordering (desc_act)")
    size = settings.get("group_size", 128)
    return Scheme("int4", 1, None if size == -1 else _group(size, "group_size"), zero_points=True)


def _compressed_tensors(settings: _Settings) -> dict[str, Scheme]:
    schemes = {}
    for name, entry in _object(settings.get("config_groups") or {}, "config_groups").items():
        group = _object(entry, name)
        targets = group.get("targets")
        if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
            raise _UnsupportedError(f"the targets of {name} are not a list of names")
        _refuse_embeddings(targets)
        if group.get("output_activations") or not group.get("weights"):
            raise _UnsupportedError(f"quantised outputs or attention ({name} has output_activations, or no weights)")
        storage = group.get("format") or settings.get("format")
        scheme = _weights(_object(group["weights"], f"{name}.weights"), storage)
        for target in targets:
            try:
                re.compile(target[3:] if target[:3] == "re:" else "")
            except re.error as error:
                raise _UnsupportedError(f"the target {target!r} is no valid pattern ({error})") from None
            schemes[target] = scheme
    return schemes


def _weights(weights: _Settings, storage: object) -> Scheme:
    """What is left out has the default that compressed-tensors gives it."""
    number, bits = weights.get("type", "int"), weights.get("num_bits", 8)
    if (number, bits) not in (("float", 8), ("int", 4)):
        raise _UnsupportedError(f"{bits!r}-bit {number!r} weights, as {storage!r} (only FP8 and INT4 load)")
    kind: Kind = "fp8" if bits == 8 else "int4"
    if storage not in _STORAGE[kind]:
        raise _UnsupportedError(f"format={storage!r} ({kind} loads from {' or '.join(_STORAGE[kind])})")
    if weights.get("actorder") not in (None, False, "weight", "static"):  # these two leave the stored order as it is
        raise _UnsupportedError(f"activation reordering (actorder={weights['actorder']!r})")
    zero_points = not weights.get("symmetric", True)
    size = weights.get("group_size")
    strategy = weights.get("strategy") or ("tensor" if size is None else "channel" if size == -1 else "group")
    if zero_points and (kind == "fp8" or strategy not in ("group", "channel")):
        raise _UnsupportedError(f"zero points in {kind} with strategy={strategy!r}")
    match strategy:
        case "tensor":
            return Scheme(kind, None, None)
        case "channel":
            return Scheme(kind, 1, None, zero_points)
        case "group":
            return Scheme(kind, 1, _group(size, "group_size"), zero_points)
        case "block":
            return Scheme(kind, *_block(weights.get("block_structure"), "block_structure"))
    raise _UnsupportedError(f"strategy={strategy!r}")


def _refuse_embeddings(targets: object) -> None:
    if "Embedding" in str(targets) or "embed_tokens" in str(targets):
        raise _UnsupportedError(f"a quantised embedding ({targets!r})")


def _require(settings: _Settings, key: str, value: object) -> None:
    if settings.get(key) is not None and str(settings[key]).lower() != str(value).lower():
        raise _UnsupportedError(f"{settings['quant_method']} with {key}={settings[key]!r} (only {value!r} loads)")


def _block(value: object, key: str) -> tuple[int, int]:
    if not isinstance(value, list) or len(value) != 2 or type(value[0]) is not int or value[0] < 1:
        raise _UnsupportedError(f"{key}={value!r} (it must be rows and columns)")
    return value[0], _group(value[1], key)


def _group(value: object, key: str) -> int:
    if type(value) is not int or value not in GROUPS:
        raise _UnsupportedError(f"groups of {value!r} columns in {key} (only {', '.join(map(str, GROUPS[::-1]))} load)")
    return value


def _object(value: object, key: str) -> _Settings:
    if not isinstance(value, dict):
        raise _UnsupportedError(f"{key} must be a JSON object, not {value!r}")
    return value
