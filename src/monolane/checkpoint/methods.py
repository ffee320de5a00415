"""Finding a checkpoint's quantisation settings, and reading each tool's into `Schemes` or refusing them by name."""

import re
from collections.abc import Mapping
from os.path import lexists
from pathlib import Path
from typing import Any

from monolane.checkpoint.jsonfile import read_object
from monolane.checkpoint.schemes import LINEAR, PATTERN, Packing, Scheme, Schemes
from monolane.errors import MonolaneError
from monolane.weights.formats import GROUPS, MXFP4_BLOCK, NVFP4_BLOCK, Coding

# Where tools have put them in config.json. `quantization` is MLX's, which is looked at only to be refused.
CONFIG_KEYS = ("quantization_config", "compression_config", "quantization")
# Older tools wrote a file beside config.json. Where it names no method, its own name tells.
SETTINGS_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": "auto-round",
}
INSTEAD = "use the model's FP8, NVFP4, AWQ or GPTQ build, or its 16-bit one with or without --quantization"

_SKIP_KEYS = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules")
_ROUTED_EXPERTS = PATTERN + r".*\.experts\."
# The compressors' projections and the weights of the indexer's heads, by DeepSeek's names and by transformers'.
_V4_PLAIN = PATTERN + r".*\.(compressor\.(indexer\.)?(wkv|wgate|kv_proj|gate_proj)|weights_proj)$"
_INTEGERS: dict[int, Coding] = {4: "int4", 8: "int8"}
_MODELOPT = {
    "FP8": Scheme("fp8", None, None),
    "W8A16_FP8": Scheme("fp8", None, None),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8", 1, None),
    "FP8_PB_WO": Scheme("fp8", 128, 128),
    "FP8_BLOCK_SCALES": Scheme("fp8", 128, 128),
    "NVFP4": Scheme("nvfp4", 1, NVFP4_BLOCK),
    "W4A16_NVFP4": Scheme("nvfp4", 1, NVFP4_BLOCK),
}
# compressed-tensors' formats, for each type and number of bits.
_STORAGE: dict[tuple[str, int], dict[str, tuple[Coding, Packing]]] = {
    ("float", 8): {"float-quantized": ("fp8", "weight"), "naive-quantized": ("fp8", "weight")},
    ("int", 8): {
        "pack-quantized": ("int8", "weight_packed"),
        "int-quantized": ("int8", "weight"),
        "naive-quantized": ("int8", "weight"),
    },
    ("int", 4): {"pack-quantized": ("int4", "weight_packed")},
    ("float", 4): {
        "nvfp4-pack-quantized": ("nvfp4", "weight_packed"),
        "mxfp4-pack-quantized": ("mxfp4", "weight_packed"),
    },
}

_Settings = Mapping[str, Any]
_Targets = dict[str, Scheme | None]  # None leaves a target at 16 bits


class _UnsupportedError(Exception):
    """Names a variant that we cannot run."""


def find_settings(config: _Settings, path: Path) -> tuple[Any, Path]:
    """The settings of the config that was read from `path`, or None, and their file. vLLM looks in the same places."""
    parts = [part for part in (config, config.get("text_config")) if isinstance(part, dict)]
    found = next((part[key] for key in CONFIG_KEYS for part in parts if part.get(key)), None)
    lacks_layers = isinstance(found, dict) and found.get("quant_algo") == "MIXED_PRECISION"
    if path.name == "config.json" and (found is None or (lacks_layers and "quantized_layers" not in found)):
        for name, method in SETTINGS_FILES.items():
            if lexists(path.with_name(name)):
                return {"quant_method": method} | read_object(path.with_name(name)), path.with_name(name)
    return found, path


def read_schemes(config: _Settings, path: Path) -> Schemes | None:
    """None if the checkpoint is not quantised."""
    found, path = find_settings(config, path)
    if found is None:
        return None
    try:
        settings = _object(found, "quantization_config")
        _refuse_extras(settings)
        match method := _method(settings):
            case "fp8" if config.get("model_type") == "deepseek_v4":
                targets = _deepseek_v4(config.get("expert_dtype") or settings.get("expert_dtype"), settings)
            case "fp8":
                targets = {LINEAR: _block_fp8(settings)}
            case "awq":
                targets = {LINEAR: _awq(settings)}
            case "gptq":
                targets = _gptq(settings)
            case "auto-round":
                targets = _auto_round(settings)
            case "modelopt":
                settings = _object(settings.get("quantization", settings), "quantization")
                targets = _modelopt(settings)
            case "compressed-tensors":
                targets = _compressed_tensors(settings)
            case "mxfp4" if config.get("model_type") == "gpt_oss":
                targets = {}
            case _:
                raise _UnsupportedError(f"{method} weights do not load")
        if method == "fp8" and settings.get("quantized_layers"):
            # ModelOpt has converted some modules of an FP8 release. Its skip list names those that it left as they
            # were, which need not be in 16 bits.
            targets, settings = _modelopt(settings) | targets, {}
        skipped = [entry for key in _SKIP_KEYS for entry in _names(settings.get(key) or [], key)]
        _names(list(targets), "the quantised modules")
        skipped += [target for target, scheme in targets.items() if scheme is None]
        return Schemes(method, {target: scheme for target, scheme in targets.items() if scheme}, tuple(skipped))
    except _UnsupportedError as error:
        raise MonolaneError(f"unsupported quantisation in {path}: {error}; {INSTEAD}") from None


def _method(settings: _Settings) -> str:
    """One name for each tool, whichever of its kernels the config was written for."""
    named = str(settings.get("quant_method") or "").lower()
    if named.startswith("modelopt") or (not named and ("quant_algo" in settings or "producer" in settings)):
        return "modelopt"
    if "auto-round" in named.replace("_", "-"):
        return "auto-round"
    if named:
        return named.replace("compressed_tensors", "compressed-tensors").removesuffix("_marlin")
    if any(key in settings for key in ("load_in_4bit", "load_in_8bit")):
        return "bitsandbytes"
    if "desc_act" in settings:
        return "gptq"
    if "bits" in settings and "group_size" in settings:
        return "MLX"
    raise _UnsupportedError("it names no quant_method")


def _refuse_extras(settings: _Settings) -> None:
    if settings.get("transform_config") or settings.get("rotation_config"):
        raise _UnsupportedError("transforms of the weights and activations, such as rotations")
    for key in ("sparsity_config", "moe_sparsity_config"):
        if settings.get(key) and _object(settings[key], key).get("format") != "dense":  # dense ones store their zeros
            raise _UnsupportedError(f"sparsity ({key})")


def _block_fp8(settings: _Settings) -> Scheme:
    if "e4m3" not in str(settings.get("fmt") or "e4m3").lower():  # some spell it as PyTorch does
        raise _UnsupportedError(f"FP8 with fmt={settings['fmt']!r} (only 'e4m3' loads)")
    _refuse_embeddings(settings.get("modules_to_convert"))
    block = settings.get("weight_block_size")
    return Scheme("fp8", None, None) if block is None else Scheme("fp8", *_block(block, "weight_block_size"))


def _deepseek_v4(expert_dtype: object, settings: _Settings) -> _Targets:
    """Its config lists none of the matrices that stay at 16 bits, and its first ones did not mention the FP4 either."""
    if expert_dtype not in (None, "fp4", "fp8"):
        raise _UnsupportedError(f"expert_dtype={expert_dtype!r} ('fp4' and 'fp8' load)")
    experts: _Targets = {} if expert_dtype == "fp8" else {_ROUTED_EXPERTS: Scheme("mxfp4", 1, MXFP4_BLOCK)}
    return experts | {_V4_PLAIN: None, LINEAR: _block_fp8(settings)}


def _awq(settings: _Settings) -> Scheme:
    """`w_bit` and `q_group_size` are the names in AutoAWQ's own file."""
    _require(settings, "AWQ", bits=4, w_bit=4, version="gemm", format="gemm", zero_point=True)
    if settings.get("backend") == "llm-awq":
        raise _UnsupportedError("backend='llm-awq' (only AWQ's GEMM layout loads)")
    return _integers({"group_size": settings.get("q_group_size", 128), **settings, "bits": 4, "sym": False}, "awq")


def _gptq(settings: _Settings) -> _Targets:
    """Each rule of GPTQModel's `dynamic` is a pattern with settings of its own, or after `-:` one to skip."""
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if layout not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
        raise _UnsupportedError(f"GPTQ that was repacked for one kernel ({'marlin' if 'gptq' in layout else layout})")
    _require(settings, "GPTQ", pack_dtype="int32")
    packing: Packing = "gptq_v2" if layout == "gptq_v2" else "gptq"
    targets: _Targets = {}
    for rule, changes in _object(settings.get("dynamic") or {}, "dynamic").items():
        if rule.startswith("-:"):
            targets[PATTERN + rule.removeprefix("-:")] = None
        elif isinstance(changes, dict) and changes:  # Qwen's builds have empty rules for tables that are not quantised
            targets[PATTERN + rule.removeprefix("+:")] = _integers({**settings, **changes}, packing)
    usual = _integers(settings, packing)
    if settings.get("lm_head"):  # as the last pattern, so that a rule for the head comes first
        targets.setdefault(f"{PATTERN}lm_head", usual)
    return targets | {LINEAR: usual}


def _auto_round(settings: _Settings) -> _Targets:
    """It packs as GPTQ or AWQ does. A key of `extra_config` is a module's name or a pattern, with its own settings."""
    layout = str(settings.get("packing_format") or settings.get("backend") or "auto_round:auto_gptq").lower()
    if "awq" in layout:
        packing: Packing = "awq"
    else:  # only the layout that is named for AutoGPTQ has its offset on the zero points
        packing = "gptq" if "gptq" in layout.replace("gptqmodel", "") else "gptq_v2"

    def scheme(changes: _Settings) -> Scheme | None:
        own = {**settings, **changes}
        if own.get("bits") in (16, 32):
            return None
        if not str(own.get("data_type", "int")).startswith("int") or str(own.get("data_type")).endswith("_dq"):
            raise _UnsupportedError(f"AutoRound with data_type={own['data_type']!r} (only integers load)")
        return _integers(own, packing)

    extras = _object(settings.get("extra_config") or {}, "extra_config").items()
    named = {
        name if re.fullmatch(r"[\w.]+", name) else f"{PATTERN}.*(?:{name})": scheme(_object(changes, name))
        for name, changes in extras
    }
    return named | {LINEAR: scheme({})}


def _integers(settings: _Settings, packing: Packing) -> Scheme:
    """From the settings that GPTQ, AWQ and AutoRound share."""
    bits, size = settings.get("bits", 4), settings.get("group_size", 128)
    if type(bits) is not int or bits not in _INTEGERS or (packing == "awq" and bits != 4):
        raise _UnsupportedError(f"bits={bits!r} (integers of 4 bits load, and except in AWQ's layout those of 8)")
    # With one group for a row, or with groups that were fixed beforehand, the stored order is the usual one.
    if settings.get("desc_act") and size != -1 and not settings.get("static_groups"):
        raise _UnsupportedError("activation reordering (desc_act)")
    zero_points = packing == "awq" or not settings.get("sym", True)
    return Scheme(_INTEGERS[bits], 1, None if size == -1 else _group(size, "group_size"), zero_points, packing)


def _modelopt(settings: _Settings) -> _Targets:
    def scheme(own: _Settings) -> Scheme:
        algorithm = str(own.get("quant_algo")).upper()
        if algorithm not in _MODELOPT:
            raise _UnsupportedError(f"ModelOpt's {algorithm} (its FP8 and NVFP4 load)")
        if _MODELOPT[algorithm].kind == "nvfp4":
            _require(own, "NVFP4", group_size=NVFP4_BLOCK)
        return _MODELOPT[algorithm]

    if settings.get("quant_algo") is None:  # only its KV cache has scales
        return {}
    if str(settings["quant_algo"]).upper() != "MIXED_PRECISION":
        return {LINEAR: scheme(settings)}
    layers = _object(settings.get("quantized_layers"), "quantized_layers")
    _refuse_embeddings(list(layers))
    return {name: scheme(_object(own, name)) for name, own in layers.items()}


def _compressed_tensors(settings: _Settings) -> _Targets:
    schemes: _Targets = {}
    for name, entry in _object(settings.get("config_groups") or {}, "config_groups").items():
        group = _object(entry, name)
        targets = _names(group.get("targets"), f"the targets of {name}")
        if group.get("weights"):  # the others quantise only activations
            _refuse_embeddings(targets)
            storage = group.get("format") or settings.get("format")
            schemes |= dict.fromkeys(targets, _weights(_object(group["weights"], f"{name}.weights"), str(storage)))
    return dict(sorted(schemes.items()))  # the order in which that library tries patterns


def _weights(weights: _Settings, storage: str) -> Scheme:
    """What is left out has the default that compressed-tensors gives it."""
    number, bits = weights.get("type", "int"), weights.get("num_bits", 8)
    formats = next((formats for key, formats in _STORAGE.items() if key == (number, bits)), {})
    if storage not in formats:
        raise _UnsupportedError(f"{bits!r}-bit {number!r} weights with format={storage!r}")
    kind, packing = formats[storage]
    if weights.get("actorder") not in (None, False, "weight", "static"):  # these two leave the stored order as it is
        raise _UnsupportedError(f"activation reordering (actorder={weights['actorder']!r})")
    zero_points = not weights.get("symmetric", True)
    size = weights.get("group_size")
    strategy = weights.get("strategy") or ("tensor" if size is None else "channel" if size == -1 else "group")
    if zero_points and (number == "float" or packing == "weight" or strategy not in ("group", "channel")):
        raise _UnsupportedError(f"zero points in {kind} with format={storage!r} and strategy={strategy!r}")
    if kind in ("nvfp4", "mxfp4"):
        block = NVFP4_BLOCK if kind == "nvfp4" else MXFP4_BLOCK
        _require(weights, kind.upper(), group_size=block)
        return Scheme(kind, 1, block, packing=packing)
    match strategy:
        case "tensor":
            return Scheme(kind, None, None, packing=packing)
        case "channel":
            return Scheme(kind, 1, None, zero_points, packing)
        case "group":
            return Scheme(kind, 1, _group(size, "group_size"), zero_points, packing)
        case "block":
            return Scheme(kind, *_block(weights.get("block_structure"), "block_structure"), packing=packing)
    raise _UnsupportedError(f"strategy={strategy!r}")


def _refuse_embeddings(targets: object) -> None:
    if "Embedding" in str(targets) or "embed_tokens" in str(targets):
        raise _UnsupportedError("a quantised embedding")


def _require(settings: _Settings, what: str, **values: object) -> None:
    for key, value in values.items():
        if settings.get(key) is not None and str(settings[key]).lower() != str(value).lower():
            raise _UnsupportedError(f"{what} with {key}={settings[key]!r} (only {value!r} loads)")


def _names(entries: object, key: str) -> list[str]:
    if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
        raise _UnsupportedError(f"{key} must be a list of names, not {entries!r}")
    for entry in entries:
        try:
            re.compile(entry.removeprefix(PATTERN) if entry.startswith(PATTERN) else "")
        except re.error as error:
            raise _UnsupportedError(f"{entry!r} in {key} is no valid pattern ({error})") from None
    return entries


def _block(value: object, key: str) -> tuple[int, int]:
    if not isinstance(value, list) or len(value) != 2 or type(value[0]) is not int or value[0] < 1:
        raise _UnsupportedError(f"{key}={value!r} (it must be rows and columns)")
    return value[0], _group(value[1], key)


def _group(value: object, key: str) -> int:
    if type(value) is not int or value <= 0 or (value not in GROUPS and value % GROUPS[0]):
        raise _UnsupportedError(f"groups of {value!r} columns in {key} (32, 64 and multiples of 128 load)")
    return value


def _object(value: object, key: str) -> _Settings:
    if not isinstance(value, dict):
        raise _UnsupportedError(f"{key} must be a JSON object, not {value!r}")
    return value
