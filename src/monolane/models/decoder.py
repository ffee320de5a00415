"""The pre-norm decoder that the families share: attention, then a gated MLP or experts, in every layer."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from transformers import PreTrainedConfig

from monolane.blocks import Attention, Embedding, Experts, Head, Mlp
from monolane.blocks.rope import Rope
from monolane.checkpoint.folder import Checkpoint
from monolane.checkpoint.source import STACK
from monolane.errors import MonolaneError
from monolane.models import settings
from monolane.models.model import Model, Stage
from monolane.models.rope import max_positions, rope_of

FeedForward = Callable[[int], Mlp | Experts]
"""Gives a layer's second block from its number, once `attention_of` has checked the hidden size."""

_ATTENTION = {
    "norm": "input_layernorm.weight",
    "q_norm": "self_attn.q_norm.weight",
    "k_norm": "self_attn.k_norm.weight",
    **{part: f"self_attn.{part}" for part in ("sinks", "k_scale", "v_scale")},
    **{part: f"self_attn.{part[0]}_proj.weight" for part in ("q", "k", "v", "out")},
    **{f"{part}_bias": f"self_attn.{part[0]}_proj.bias" for part in ("q", "k", "v", "out")},
}
_MLP = {
    "norm": "post_attention_layernorm.weight",
    **{part: f"mlp.{part}_proj.weight" for part in ("gate", "up", "down")},
    **{f"{part}_bias": f"mlp.{part}_proj.bias" for part in ("gate", "up", "down")},
}
_EXPERTS = {part: name.replace("mlp.", f"mlp{STACK}") for part, name in _MLP.items()}
_EXPERTS |= {"router": "mlp.{router}.weight", "router_bias": "mlp.{router}.bias"}
_NAMES = {Attention: _ATTENTION, Mlp: _MLP, Experts: _EXPERTS}


def dense(config: PreTrainedConfig, *, bias: bool = False) -> FeedForward:
    """An MLP in every layer."""
    settings.refuse_experts(config)
    return lambda _: mlp_of(config, bias=bias)


def decoder(
    checkpoint: Checkpoint,
    feed_forward: FeedForward,
    *,
    qkv_bias: bool = False,
    out_bias: bool = False,
    qk_norm: bool = False,
    sinks: bool = False,
    router: str = "router",
) -> Model:
    config = checkpoint.config
    settings.refuse_switches(config, settings.FOREIGN_SWITCHES | {"shared_expert_intermediate_size": (0,)})
    attention = attention_of(config, rope_of(config, settings.head_dim(config)))
    attention = replace(attention, qkv_bias=qkv_bias, out_bias=out_bias, qk_norm=qk_norm, sinks=sinks)
    stages = []
    for layer, window in enumerate(settings.layer_windows(config)):
        for block in (replace(attention, window=window), feed_forward(layer)):
            stages.append(layer_stage(checkpoint, layer, block, router))
    return with_ends(checkpoint, stages)


def attention_of(config: PreTrainedConfig, rope: Rope) -> Attention:
    """With the config's sizes, and every switch off."""
    hidden = settings.count(config, "hidden_size", settings.TILE)
    heads = settings.count(config, "num_attention_heads", most=settings.MAX_HEADS)
    kv_heads = settings.count(config, "num_key_value_heads")
    if heads % kv_heads:
        raise MonolaneError(f"num_attention_heads ({heads}) is not a multiple of num_key_value_heads ({kv_heads})")
    eps = settings.norm_eps(config)
    return Attention(hidden, heads, kv_heads, settings.head_dim(config), eps, rope)


def mlp_of(config: PreTrainedConfig, *, bias: bool = False) -> Mlp:
    width = settings.count(config, "intermediate_size", settings.TILE)
    return Mlp(config.hidden_size, width, settings.norm_eps(config), bias)


def layer_stage(checkpoint: Checkpoint, layer: int, block: Attention | Mlp | Experts, router: str = "router") -> Stage:
    """With the names that most families give its tensors."""
    return Stage(block, usual_names(type(block), f"{checkpoint.body}layers.{layer}.", router))


def usual_names(kind: type[Attention | Mlp | Experts], prefix: str, router: str = "router") -> dict[str, str]:
    return {part: prefix + name.replace("{router}", router) for part, name in _NAMES[kind].items()}


def with_ends(checkpoint: Checkpoint, layers: Sequence[Stage]) -> Model:
    """A separate drafter can tap the model if each of its layers is two blocks on one residual."""
    config = checkpoint.config
    vocab, positions = settings.count(config, "vocab_size"), max_positions(config)
    hidden, eps = config.hidden_size, settings.norm_eps(config)
    # Only here, with the whole config accepted, are the weights first needed.
    embedding_table, head_table = _tables(checkpoint, (vocab, hidden))
    embedding = Stage(Embedding(vocab, hidden), {"table": embedding_table})
    head = Stage(Head(vocab, hidden, eps), {"norm": f"{checkpoint.body}norm.weight", "table": head_table})
    inputs = range(0, len(layers), 2) if all(stage.block.streams() == 1 for stage in layers) else ()
    return Model((embedding, *layers, head), vocab, positions, layer_inputs=tuple(inputs))


def _tables(checkpoint: Checkpoint, shape: tuple[int, int]) -> tuple[str, str]:
    """The embedding's tensor and the head's. As in transformers, a stored head that differs is never tied."""
    files, (embedding, head) = checkpoint.files, checkpoint.tables
    if not checkpoint.config.tie_word_embeddings:
        return embedding, head
    if files is None or head not in files.names:
        return embedding, embedding
    if embedding not in files.names:
        return head, head
    return embedding, embedding if files.equal(embedding, head, shape) else head
