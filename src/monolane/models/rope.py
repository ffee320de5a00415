"""A config's rotary frequencies. Transformers has already brought its older spellings into `rope_parameters`."""

import copy
import math

import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from monolane.blocks.rope import Rope
from monolane.errors import MonolaneError
from monolane.models.settings import count, positive

# "dynamic" and "longrope" are absent because their frequencies change with the length, which makes cached keys stale.
_TYPES = ("default", "linear", "llama3", "yarn")


def rope_of(config: PreTrainedConfig, head_dim: int) -> Rope:
    parameters = config.rope_parameters
    if (share := parameters.get("partial_rotary_factor")) not in (None, 1):
        raise MonolaneError(f"partial_rotary_factor={share!r} is not supported in a {config.model_type} config")
    if "mrope_section" in parameters:
        raise MonolaneError("mrope_section in the RoPE settings is not supported")
    return _turning(config, head_dim, head_dim)


def partial_rope_of(config: PreTrainedConfig, head_dim: int) -> tuple[Rope, int]:
    """A RoPE whose last pairs stand still, and how many dimensions it turns.

    `mrope_section` changes nothing here: its axes all have the same position in text.
    """
    share = positive(config.rope_parameters.get("partial_rotary_factor", 1.0), "partial_rotary_factor")
    turned = int(head_dim * share)
    if turned % 2 or not 0 < turned <= head_dim:
        raise MonolaneError(f"partial_rotary_factor={share!r} does not give whole pairs of a head of {head_dim}")
    rope = _turning(config, head_dim, turned)
    return Rope(rope.frequencies + (0.0,) * ((head_dim - turned) // 2), rope.magnitude), turned


def named_rope_of(config: PreTrainedConfig, name: str, head_dim: int) -> Rope:
    """One of a config's several RoPEs. It has frequencies only for the dimensions that it turns."""
    config = copy.deepcopy(config)
    config.rope_parameters = config.rope_parameters[name]
    rope, turned = partial_rope_of(config, head_dim)
    return Rope(rope.frequencies[: turned // 2], rope.magnitude)


def _turning(config: PreTrainedConfig, head_dim: int, turned: int) -> Rope:
    parameters = config.rope_parameters
    kind = parameters.get("rope_type", "default")
    if kind not in _TYPES:
        raise MonolaneError(f"RoPE type {kind!r} is not supported; these are: {', '.join(_TYPES)}")
    for key, value in parameters.items():
        if isinstance(value, dict):
            raise MonolaneError(f"{key} in the RoPE settings is not supported")
    base = positive(parameters.get("rope_theta"), "rope_theta")
    if kind == "default":
        return Rope(tuple((1.0 / base ** (torch.arange(0, turned, 2, dtype=torch.float32) / turned)).tolist()))
    if parameters.get("factor") is not None:
        positive(parameters["factor"], "the RoPE factor")
    config = copy.deepcopy(config)
    if getattr(config, "head_dim", None) != head_dim:  # in some configs it cannot be set
        config.head_dim = head_dim
    try:
        frequencies, magnitude = ROPE_INIT_FUNCTIONS[kind](config)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise MonolaneError(f"the {kind} RoPE settings are not valid: {error!r}") from error
    if not frequencies.isfinite().all():
        raise MonolaneError(f"the {kind} RoPE settings give frequencies that are not finite")
    return Rope(tuple(frequencies.tolist()), positive(magnitude, "the RoPE attention_factor"))


def max_positions(config: PreTrainedConfig) -> int:
    """The model's context. Qwen's recipe for YaRN extends it and leaves `max_position_embeddings` as it was."""
    declared = count(config, "max_position_embeddings")
    parameters = config.rope_parameters
    if parameters.get("rope_type") == "yarn" and parameters.get("factor"):
        return max(declared, math.floor(parameters["factor"] * parameters["original_max_position_embeddings"]))
    return declared
