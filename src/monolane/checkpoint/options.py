"""What a user may say about where a checkpoint comes from, and how their overrides are merged into its settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from monolane.errors import MonolaneError, RequestError
from monolane.sampling import SamplingParams, check_integer

SAMPLING_DEFAULTS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
_GENERATION_KEYS = (*SAMPLING_DEFAULTS, "do_sample", "eos_token_id", "max_new_tokens")
_ROPE_KEYS = ("rope_scaling", "rope_parameters")  # the old name and the new one. If both are set, the old one counts
_TEXT = "text_config"


@dataclass(frozen=True, kw_only=True)
class CheckpointOptions:
    revision: str | None = None  # a branch, a tag or a commit on the Hub
    download_dir: str | Path | None = None  # in place of the Hub's usual cache
    hf_overrides: Mapping[str, Any] = field(default_factory=dict)  # merged into config.json
    generation_overrides: Mapping[str, Any] = field(default_factory=dict)  # for generation_config.json; None unsets
    tokenizer: str | Path | None = None  # a Hub name or a folder, in place of the model's own tokenizer and template

    def __post_init__(self) -> None:
        if self.revision is not None and not (isinstance(self.revision, str) and self.revision):
            raise MonolaneError(f"revision must be a branch, a tag or a commit, not {self.revision!r}")
        for name, wanted in (("download_dir", "a folder"), ("tokenizer", "a Hub name or a folder")):
            if (path := getattr(self, name)) is not None and not (isinstance(path, str | Path) and path):
                raise MonolaneError(f"{name} must be {wanted}, not {path!r}")
        for name in ("hf_overrides", "generation_overrides"):
            if not isinstance(overrides := getattr(self, name), Mapping):
                raise MonolaneError(f"{name} must be a dictionary, not {overrides!r}")
        _check_generation(self.generation_overrides)


def _check_generation(overrides: Mapping[str, Any]) -> None:
    """A bad default would otherwise show only later, as an error in every request."""
    for key in overrides:
        if key not in _GENERATION_KEYS:
            raise MonolaneError(
                f"the generation config's {key!r} has no effect here; these can be set: {', '.join(_GENERATION_KEYS)}"
            )
    try:
        SamplingParams(**{key: overrides[key] for key in SAMPLING_DEFAULTS if key in overrides})
        check_integer("max_new_tokens", overrides.get("max_new_tokens"), 1)
        if not isinstance(overrides.get("do_sample"), bool | None):
            raise RequestError(f"do_sample must be true or false, not {overrides['do_sample']!r}")
    except RequestError as error:
        raise MonolaneError(f"in the overrides of the generation config, {error}") from None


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
