"""Merging a user's overrides into config.json and generation_config.json."""

from collections.abc import Mapping
from typing import Any

_ROPE_KEYS = ("rope_scaling", "rope_parameters")  # the old name and the new one. If both are set, the old one counts
_TEXT = "text_config"


def override_config(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Nested objects are merged key by key. A setting of the language model need not be wrapped in `text_config`."""
    text, text_overrides = settings.get(_TEXT), overrides.get(_TEXT, {})
    if not isinstance(text, Mapping) or not isinstance(text_overrides, Mapping):
        return _merged_with_rope(settings, overrides)
    outer = {key: value for key, value in overrides.items() if key != _TEXT}
    inner = {key: value for key, value in outer.items() if key not in ("model_type", "architectures")}
    outer = {key: value for key, value in outer.items() if key not in _ROPE_KEYS}
    return _merged(settings, outer) | {_TEXT: _merged_with_rope(text, inner | dict(text_overrides))}


def override_generation(generation: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    # The checkpoint's `do_sample: false` would make the user's temperature count for nothing.
    sampled = {"do_sample": True} if overrides.get("temperature") is not None else {}
    return {**generation, **sampled, **overrides}


def _merged(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(settings)
    for key, value in overrides.items():
        both_objects = isinstance(value, Mapping) and isinstance(settings.get(key), Mapping)
        merged[key] = _merged(settings[key], value) if both_objects else value
    return merged


def _merged_with_rope(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """RoPE's settings have an old and a new spelling, and the file and the user may each have either.

    Left to transformers, one spelling would hide the other: the override would be ignored, or the base would be lost.
    """
    merged = _merged(settings, overrides)
    objects = [each[key] for each in (settings, overrides) for key in _ROPE_KEYS if each.get(key) is not None]
    if not overrides.keys() & {*_ROPE_KEYS, "rope_theta"} or not all(isinstance(each, Mapping) for each in objects):
        return merged
    stored = _rope_in(settings)
    if any(key in overrides and overrides[key] is None for key in _ROPE_KEYS):  # null turns scaling off
        stored = {key: stored[key] for key in ("rope_theta", "partial_rotary_factor") if key in stored}
    merged.pop("rope_scaling", None)
    return merged | {"rope_parameters": {"rope_type": "default"} | stored | _rope_in(overrides)}


def _rope_in(settings: Mapping[str, Any]) -> dict[str, Any]:
    """In the new spelling."""
    rope = dict(next((settings[key] for key in _ROPE_KEYS if settings.get(key)), {}))
    if "type" in rope:
        rope.setdefault("rope_type", rope.pop("type"))
    if "rope_theta" in settings:
        rope.setdefault("rope_theta", settings["rope_theta"])
    return rope
