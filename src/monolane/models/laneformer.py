"""Laneformer: to the rest of the engine a Llama, until `sharding.split` cuts it into its lanes."""

from dataclasses import replace

from transformers import PreTrainedConfig

from monolane.blocks import Attention, Mlp
from monolane.blocks.ends import Merge
from monolane.checkpoint.folder import Checkpoint
from monolane.models import settings
from monolane.models.decoder import attention_of, with_ends
from monolane.models.lanes import Lanes
from monolane.models.model import Model, Stage, Stored
from monolane.models.rope import rope_of

_ATTENTION = {"norm": "attention_norm", **{part: f"attention.w{part[0]}" for part in ("q", "k", "v", "out")}}
_MLP = {"norm": "ffn_norm", "gate": "feed_forward.w1", "up": "feed_forward.w3", "down": "feed_forward.w2"}


def describe(checkpoint: Checkpoint) -> Model:
    config = checkpoint.config
    lanes, attention = _lanes_of(config), attention_of(config, rope_of(config, settings.head_dim(config)))
    tiles = lanes.count * settings.TILE  # a lane cannot be padded: that would move its rows to another
    mlp = Mlp(attention.hidden, settings.count(config, "intermediate_size", tiles), attention.eps)
    settings.count(config, "vocab_size", tiles if lanes.merge is None else 1)

    stages = []
    for layer, window in enumerate(settings.layer_windows(config)):
        stages.append(_attention_stage(replace(attention, window=window), _names(layer, _ATTENTION)))
        stages.append(Stage(mlp, _names(layer, _MLP)))
    model = replace(with_ends(checkpoint, stages), lanes=lanes)
    if lanes.own_gains:
        embedding, *normalising = model.stages
        own = (_with_own_gains(stage, lanes.count, attention.hidden) for stage in normalising)
        return replace(model, stages=(embedding, *own))
    return model


def _lanes_of(config: PreTrainedConfig) -> Lanes:
    merge: Merge = "sum" if config.pre_norm_lane_agg else "mean"
    return Lanes(
        count=config.num_lanes,
        delay=config.broadcast_delay,
        exchanges=(config.use_attention_comm, config.use_mlp_comm),
        early=config.use_early_comm,
        own_gains=not config.replicated_rmsn_scale,
        merge=None if config.lm_head_type == "vocab_parallel" else merge,
    )


def _names(layer: int, modules: dict[str, str]) -> dict[str, str]:
    return {part: f"model.layers.{layer}.{module}.weight" for part, module in modules.items()}


def _attention_stage(block: Attention, names: dict[str, str]) -> Stage:
    """Its RoPE turns neighbours, and ours pairs i with i + head_dim / 2. Queries and keys are reordered alike."""
    dim, half = block.head_dim, block.head_dim // 2

    def apart(stored: Stored) -> Stored:
        (rows,) = stored.places
        return replace(stored, places=tuple(range(at + i, at + dim, half) for at in rows[::dim] for i in range(half)))

    q, k, v = Stage(block, names).stored("qkv")
    return Stage(block, names, layouts={"qkv": (apart(q), apart(k), v)})


def _with_own_gains(stage: Stage, lanes: int, hidden: int) -> Stage:
    """The rows of all the lanes, of which a split keeps one lane's."""
    name = stage.names["norm"].removesuffix("weight") + "scale"
    return replace(stage, layouts={**stage.layouts, "norm": (Stored(name, (lanes, hidden), (range(lanes * hidden),)),)})
