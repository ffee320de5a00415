"""What a user may say about where a checkpoint comes from, and what to change in its settings."""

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
