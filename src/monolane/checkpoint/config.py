"""From what config.json says to one of transformers' config classes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

from monolane.checkpoint.lane_config import LANEFORMER, lane_config
from monolane.checkpoint.methods import CONFIG_KEYS
from monolane.checkpoint.older_transformers import readable
from monolane.errors import MonolaneError, one_line

# Refused before their configs are read, which would otherwise fail over some detail and hide the cause.
_NOT_YET = ("kimi_linear", "kimi_vl")
_KIMI_K25_NAMES = ("KimiK25ForConditionalGeneration", "Kimi_K25ForConditionalGeneration")  # published; transformers'


def parse_config(settings: dict[str, Any], path: Path) -> PreTrainedConfig:
    """Builds one of transformers' own config classes, so that `auto_map` is never followed into a checkpoint's code."""
    model_type = settings.get("model_type")
    if not isinstance(model_type, str):
        raise MonolaneError(f"{path} names no model_type")
    if model_type.startswith(_NOT_YET):
        raise MonolaneError(f"architecture {model_type!r} is not supported yet")
    names = settings.get("architectures") or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise MonolaneError(f"architectures in {path} must be a list of names, not {names!r}")
    if model_type == "kimi_k25":
        return parse_config(_kimi_text(settings, names, path), path)
    if model_type == "kimi_k2":  # it differs from DeepSeek-V3 in its tokenizer alone
        return parse_config(settings | {"model_type": "deepseek_v3"}, path)
    if model_type == LANEFORMER:
        return lane_config(settings, path)
    settings = readable(settings)
    if settings["model_type"] not in CONFIG_MAPPING:
        raise MonolaneError(f"unknown architecture {model_type!r} in {path} (a checkpoint's own code is never run)")
    # Transformers only ever gets dequantised weights from us, so its config describes the plain model.
    settings = _unquantised(settings)
    if isinstance(settings.get("text_config"), dict):
        settings["text_config"] = _unquantised(settings["text_config"])
    try:
        config: PreTrainedConfig = CONFIG_MAPPING[settings["model_type"]](**settings)
    except Exception as error:  # transformers checks the fields, and raises errors of many kinds
        raise MonolaneError(f"{path} is not a valid {model_type} config: {one_line(error)}") from error
    if settings["model_type"] != model_type:  # it was read as another, and keeps its own name
        config.get_text_config().update({"model_type": f"{model_type}_text"})
        config.update({"model_type": model_type})
    return config


def _kimi_text(settings: Mapping[str, Any], names: list[str], path: Path) -> dict[str, Any]:
    """The settings of the language model beside Kimi's vision tower."""
    for name in names:
        if name not in _KIMI_K25_NAMES:
            raise MonolaneError(f"architecture {name!r} is not supported: it is no plain kimi_k25 model")
    text = settings.get("text_config")
    if not isinstance(text, dict) or text.get("model_type", "kimi_k2") not in ("kimi_k2", "deepseek_v3"):
        raise MonolaneError(f"text_config in {path} must be the settings of a kimi_k2 model")
    inherited = {key: settings[key] for key in ("dtype", "torch_dtype", "eos_token_id") if key in settings}
    tied = {key: settings[key] for key in ("tie_word_embeddings",) if key in settings}
    return inherited | text | tied | {"model_type": "kimi_k2"}


def _unquantised(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in CONFIG_KEYS}


def has_text_part(config: PreTrainedConfig) -> bool:
    """Whether it describes a language model of its own family, beside a vision tower."""
    return getattr(getattr(config, "text_config", None), "model_type", None) == f"{config.model_type}_text"


def text_config(whole: PreTrainedConfig, settings: Mapping[str, Any]) -> PreTrainedConfig:
    """The head belongs to the whole model, so the outer `tie_word_embeddings` counts, if there is one."""
    text: PreTrainedConfig = whole.text_config
    text.architectures, text.dtype = whole.architectures, text.dtype or whole.dtype
    text.tie_word_embeddings = settings.get("tie_word_embeddings", text.tie_word_embeddings)
    return text


def eos_ids_in(settings: Mapping[str, Any], path: Path) -> set[int]:
    value = settings.get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token) is int for token in ids):
        raise MonolaneError(f"eos_token_id in {path} must be a token id or a list of them, not {value!r}")
    return set(ids)


def expert_count_key(config: PreTrainedConfig) -> str:
    """Families, and versions of transformers, differ."""
    return "num_experts" if hasattr(config, "num_experts") else "num_local_experts"
