"""Laneformer's config.json, read strictly.

What we know of the published model is pieced together from public material, so no default is trusted, and a key that
we do not know is taken to change the arithmetic.
"""

from collections.abc import Mapping
from inspect import get_annotations
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from monolane.errors import MonolaneError, one_line
from monolane.laneformer import LaneformerConfig

LANEFORMER = LaneformerConfig.model_type

_HARMLESS = ("torch_dtype", "use_cache", "initializer_range", "bos_token_id", "eos_token_id", "pad_token_id")
_TYPES = {key: kind for key, kind in get_annotations(LaneformerConfig).items() if key not in _HARMLESS}
_SIZES = [key for key, kind in _TYPES.items() if kind is int]
_SWITCHES = [key for key, kind in _TYPES.items() if kind is bool]
_REQUIRED = (*_SIZES, *_SWITCHES, "lm_head_type", "sliding_window", "swa_layers", "norm_eps", "rope_theta")
_UNUSED = ("auto_map", "attention_dropout", "unk_token_id")  # a checkpoint's own code is never run
_NEUTRAL = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
_DERIVED = ("head_dim", "layer_types")  # the config class checks that they agree with the rest
_LLAMA3 = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


def lane_config(stored: Mapping[str, Any], path: Path) -> PreTrainedConfig:
    try:
        settings = _with_plain_rope(stored)
        _check_keys(settings)
        _check_values(settings)
        return LaneformerConfig(**{key: value for key, value in settings.items() if key not in (*_UNUSED, *_NEUTRAL)})
    except Exception as error:  # transformers checks the fields too, and raises errors of many kinds
        raise MonolaneError(f"{path} is not a valid {LANEFORMER} config: {one_line(error)}") from error


def _with_plain_rope(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Transformers 5 may save `rope_theta` and `rope_scaling` together, as `rope_parameters`."""
    settings = dict(stored)
    spellings = [rope for key in ("rope_parameters", "rope_scaling") if (rope := settings.pop(key, None)) is not None]
    if not spellings:
        return settings
    if len(spellings) > 1 or not isinstance(spellings[0], dict):
        raise ValueError("RoPE's scaling must be one object, in rope_scaling or in rope_parameters")
    rope = dict(spellings[0])
    if "rope_theta" in rope and settings.setdefault("rope_theta", rope["rope_theta"]) != rope.pop("rope_theta"):
        raise ValueError("it gives two values for rope_theta")
    kind = rope.pop("rope_type", rope.pop("type", None))
    if kind == "default" and not rope:
        return settings
    if kind != "llama3" or rope.keys() != set(_LLAMA3):
        raise ValueError(f"RoPE's scaling must have rope_type 'llama3' and {', '.join(_LLAMA3)}, not {spellings[0]!r}")
    if not all(type(value) in (int, float) and value > 0 for value in rope.values()):
        raise ValueError(f"RoPE's scaling must have positive numbers, not {spellings[0]!r}")
    if rope["low_freq_factor"] >= rope["high_freq_factor"]:
        raise ValueError("RoPE's low_freq_factor must be less than its high_freq_factor")
    return settings | {"rope_scaling": rope | {"rope_type": kind}}


def _check_keys(settings: Mapping[str, Any]) -> None:
    if missing := [key for key in _REQUIRED if key not in settings]:
        raise ValueError(f"it lacks {', '.join(missing)}, and no default is assumed")
    known = {*_REQUIRED, *_HARMLESS, *_UNUSED, *_NEUTRAL, *_DERIVED, "rope_scaling", *PreTrainedConfig().to_dict()}
    if unknown := sorted(settings.keys() - known):
        raise ValueError(f"it has {', '.join(unknown)}, which we do not know and which may change the arithmetic")


def _check_values(settings: Mapping[str, Any]) -> None:
    for keys, kind, words in ((_SIZES, int, "an integer"), (_SWITCHES, bool, "true or false")):
        for key in keys:
            if type(settings[key]) is not kind:
                raise ValueError(f"{key} must be {words}, not {settings[key]!r}")
    for key, neutral in _NEUTRAL.items():
        if settings.get(key, neutral) != neutral:
            raise ValueError(f"{key}={settings[key]!r} is not supported")
    if type(settings["rope_theta"]) not in (int, float):
        raise ValueError(f"rope_theta must be a number, not {settings['rope_theta']!r}")
    window, windowed, layers = settings["sliding_window"], settings["swa_layers"], range(settings["num_hidden_layers"])
    if window is None and windowed:
        raise ValueError("swa_layers names layers, but there is no sliding_window")
    if window is not None and not (
        isinstance(windowed, list) and all(type(layer) is int and layer in layers for layer in windowed)
    ):
        raise ValueError(f"swa_layers must list layers from 0 to {len(layers) - 1}, not {windowed!r}")
