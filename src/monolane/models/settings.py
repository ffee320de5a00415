"""Reading a config's numbers and switches. Kernel source is generated from them, so each one is checked."""

import math

from transformers import PreTrainedConfig

from monolane.checkpoint.config import expert_count_key
from monolane.checkpoint.lane_config import LANEFORMER
from monolane.errors import MonolaneError

TILE = 16  # a tensor-core product is this wide
_MAX_HEAD_DIM = 256
_MAX_EXPERTS = 1023  # the most groups that PyTorch's grouped product takes
MAX_LAYERS = 1024  # far beyond any model; a slip in a config should not build stages for minutes
MAX_HEADS = 1024  # likewise

# Switches of related architectures that change the arithmetic, with the values at which they do not. Transformers
# would ignore most of them in these families, and give the logits of some other model.
FOREIGN_SWITCHES: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "alibi": (False,),
    "rope_interleaved": (False,),
    "use_mrope": (False,),
    "no_rope_layers": (),
    "attention_chunk_size": (),
    "dual_chunk_attention_config": (),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "clip_qkv": (),
    "query_pre_attn_scalar": (),
    "attention_multiplier": (),
    "embedding_multiplier": (1,),
    "residual_multiplier": (1,),
    "scale_emb": (1,),
    "scale_depth": (),
    "logit_scale": (1,),
    "logits_scaling": (1,),
}


def refuse_experts(config: PreTrainedConfig) -> None:
    refuse_switches(config, {"num_experts": (0, 1), "num_local_experts": (0, 1)})


def refuse_switches(config: PreTrainedConfig, switches: dict[str, tuple[object, ...]]) -> None:
    """Each of these settings must be unset, or have one of its neutral values."""
    for key, neutral in switches.items():
        value = getattr(config, key, None)
        if value is not None and value not in neutral:
            raise MonolaneError(f"{key}={value!r} is not supported in a {config.model_type} config")


def count(config: PreTrainedConfig, key: str, multiple_of: int = 1, most: float = math.inf) -> int:
    value = getattr(config, key, None)
    if type(value) is not int or value < 1 or value % multiple_of:
        kind = "integer" if multiple_of == 1 else f"multiple of {multiple_of}"
        raise MonolaneError(f"{key} in the config must be a positive {kind}, not {value!r}")
    if value > most:
        raise MonolaneError(f"{key} in the config must be at most {most}, not {value}")
    return value


def positive(value: object, key: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise MonolaneError(f"{key} in the config must be a positive number, not {value!r}")
    return float(value)


def norm_eps(config: PreTrainedConfig) -> float:
    key = "norm_eps" if config.model_type == LANEFORMER else "rms_norm_eps"
    return positive(getattr(config, key), key)


def experts(config: PreTrainedConfig, shared: int = 0) -> tuple[int, int]:
    """How many experts a layer has beside `shared` ones, and how many of them a token takes."""
    total, chosen = count(config, expert_count_key(config)), count(config, "num_experts_per_tok")
    if total + shared > _MAX_EXPERTS:
        raise MonolaneError(f"a layer may have at most {_MAX_EXPERTS} experts, not {total + shared}")
    if chosen > total:
        raise MonolaneError(f"num_experts_per_tok ({chosen}) is more than the {total} experts of a layer")
    return total, chosen


def is_sparse(config: PreTrainedConfig, layer: int) -> bool:
    """Whether a layer of one of Qwen's families has experts."""
    return (layer + 1) % count(config, "decoder_sparse_step") == 0 and layer not in config.mlp_only_layers


def head_dim(config: PreTrainedConfig) -> int:
    size = getattr(config, "head_dim", None)
    if size is None:
        size = count(config, "hidden_size") // count(config, "num_attention_heads")
    if type(size) is not int or size % TILE or not TILE <= size <= _MAX_HEAD_DIM:
        raise MonolaneError(
            f"the head size (head_dim) must be a multiple of {TILE} up to {_MAX_HEAD_DIM}, not {size!r}"
        )
    return size


def layer_windows(config: PreTrainedConfig) -> list[int | None]:
    """Each layer's sliding window. Without `layer_types`, a window holds for every layer."""
    kinds = layer_kinds(config, ("full_attention", "sliding_attention"))
    return [count(config, "sliding_window") if kind == "sliding_attention" else None for kind in kinds]


def layer_kinds(config: PreTrainedConfig, supported: tuple[str, ...]) -> list[str]:
    layers = count(config, "num_hidden_layers", most=MAX_LAYERS)
    usual = "full_attention" if getattr(config, "sliding_window", None) is None else "sliding_attention"
    kinds = getattr(config, "layer_types", None) or [usual] * layers
    if len(kinds) != layers:
        raise MonolaneError(f"layer_types in the config has {len(kinds)} entries for {layers} layers")
    for kind in kinds:
        if kind not in supported:
            raise MonolaneError(f"layer type {kind!r} is not supported")
    return list(kinds)
