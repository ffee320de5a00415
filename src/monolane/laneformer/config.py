"""Laneformer's sizes and switches, under their published names."""

from dataclasses import field
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

_HEAD_TYPES = ("replicate", "vocab_parallel")
_ROPE_TYPES = ("default", "llama3")


class LaneformerConfig(PreTrainedConfig):
    """A Llama-type decoder cut into lanes, each with a residual of its own. The default sizes are Laneformer 2B's.

    `rope_theta` and `rope_scaling` are given and saved under those names. In between, as for every model,
    transformers holds them in `rope_parameters`.
    """

    model_type = "laneformer"

    vocab_size: int = 32000
    hidden_size: int = 3072
    intermediate_size: int = 12288  # this and the heads count all lanes together
    num_hidden_layers: int = 15
    num_attention_heads: int = 32
    num_key_value_heads: int = 16
    max_position_embeddings: int = 4096

    num_lanes: int = 8
    broadcast_delay: int = 2  # layers until a lane gets the others' outputs; 0 is ordinary tensor parallelism
    use_attention_comm: bool = True
    use_mlp_comm: bool = True
    use_early_comm: bool = False  # the first `broadcast_delay` layers sum over the lanes at once
    replicated_rmsn_scale: bool = True  # the lanes share each norm's gains
    lm_head_type: str = "replicate"
    pre_norm_lane_agg: bool = False  # only a replicated head heeds this
    tie_word_embeddings: bool = False

    sliding_window: int | None = None  # keys, the query's own included
    swa_layers: list[int] = field(default_factory=list)
    norm_eps: float = 1e-5
    rope_parameters: dict[str, Any] = field(default_factory=dict)

    initializer_range: float = 0.02
    use_cache: bool = True
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        self._check_sizes()
        self._check_head()
        for derived in ("head_dim", "layer_types"):  # a config.json may spell them out
            if (given := kwargs.pop(derived, None)) not in (None, getattr(self, derived)):
                raise ValueError(f"{derived} is {given!r}, but the other settings give {getattr(self, derived)!r}")
        super().__post_init__(**kwargs)
        if (rope_type := self.rope_parameters["rope_type"]) not in _ROPE_TYPES:
            raise ValueError(f"RoPE scaling must be one of {', '.join(_ROPE_TYPES)}, not {rope_type!r}")

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def sums_lanes_before_norm(self) -> bool:
        return self.lm_head_type == "replicate" and self.pre_norm_lane_agg

    @property
    def layer_types(self) -> list[str]:
        """Without this, transformers' cache would apply `sliding_window` to every layer."""
        windows = map(self.window_of, range(self.num_hidden_layers))
        return ["full_attention" if window is None else "sliding_attention" for window in windows]

    def window_of(self, layer: int) -> int | None:
        return self.sliding_window if layer in (self.swa_layers or ()) else None

    def to_dict(self) -> dict[str, Any]:
        settings = super().to_dict()
        rope = settings.pop("rope_parameters")
        settings["rope_theta"] = rope.pop("rope_theta")
        settings["rope_scaling"] = None if rope["rope_type"] == "default" else rope
        return settings

    def _check_sizes(self) -> None:
        divisions = [
            ("num_key_value_heads", "num_lanes"),
            ("num_attention_heads", "num_key_value_heads"),
            ("hidden_size", "num_attention_heads"),
            ("intermediate_size", "num_lanes"),
        ]
        if self.lm_head_type == "vocab_parallel":
            divisions.append(("vocab_size", "num_lanes"))
        for whole, part in divisions:
            size, parts = getattr(self, whole), getattr(self, part)
            if min(size, parts) < 1 or size % parts:
                raise ValueError(f"{whole} ({size}) must be a positive multiple of {part} ({parts})")
        if self.head_dim % 2:
            raise ValueError(f"RoPE turns pairs of values, so a head cannot have {self.head_dim}")
        if self.broadcast_delay < 0:
            raise ValueError(f"broadcast_delay must be 0 or more, not {self.broadcast_delay}")
        if self.sliding_window is not None and self.sliding_window < 1:
            raise ValueError(f"sliding_window must be 1 or more, not {self.sliding_window}")

    def _check_head(self) -> None:
        if self.lm_head_type not in _HEAD_TYPES:
            raise ValueError(f"lm_head_type must be one of {', '.join(_HEAD_TYPES)}, not {self.lm_head_type!r}")
        if self.sums_lanes_before_norm and not self.replicated_rmsn_scale:
            raise ValueError("pre_norm_lane_agg needs replicated_rmsn_scale: the sum of the lanes has no lane's gains")


AutoConfig.register(LaneformerConfig.model_type, LaneformerConfig, exist_ok=True)
