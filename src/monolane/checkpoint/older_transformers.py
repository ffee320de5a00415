"""Model types that the oldest transformers we support does not have, and that it can read as a type that it has."""

from collections.abc import Mapping
from typing import Any

from transformers import CONFIG_MAPPING

_READ_AS = {"qwen4": "qwen4_exp", "qwen4_moe": "qwen4_exp"}
_LAYER_TYPES = ("indexed_attention", "qwen_sparse_attention")  # versions' own names for the published `full_attention`


def readable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The same settings, as the installed version takes them."""
    model_type = str(settings["model_type"])
    family = model_type.removesuffix("_text")
    if family not in (*_READ_AS, *_READ_AS.values()):
        return dict(settings)
    changed = dict(settings)
    if model_type not in CONFIG_MAPPING:
        changed["model_type"] = model_type.replace(family, _READ_AS[family])
        changed.pop("vision_config", None)
    if isinstance(kinds := settings.get("layer_types"), list):
        changed["layer_types"] = ["full_attention" if kind in _LAYER_TYPES else kind for kind in kinds]
    if isinstance(text := settings.get("text_config"), dict):
        changed["text_config"] = readable(text | {"model_type": f"{family}_text"})
    return changed
