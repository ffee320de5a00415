"""The families with latent attention: DeepSeek-V3, which the text part of Kimi's models also is, and GLM-4.7-Flash."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from transformers import PreTrainedConfig

from monolane.blocks import LatentAttention, Mlp
from monolane.blocks.draft_attention import DraftLatentAttention
from monolane.checkpoint.folder import Checkpoint
from monolane.errors import MonolaneError
from monolane.models import settings
from monolane.models.decoder import mlp_of, usual_names, with_ends
from monolane.models.deepseek_experts import deepseek_experts
from monolane.models.draft_stages import MtpModules, as_subclass, plain_mtp
from monolane.models.model import Drafter, Excerpt, Model, Stage, Stored
from monolane.models.rope import rope_of

_LATENT_EPS = 1e-6  # transformers' for the two norms inside attention, whatever the config says
_MAX_RANK = 512  # the kernel holds an entry's sums in registers
_MAX_ROPE_DIM = 128
# `index_topk` is DeepSeek-V3.2's sparse attention. Transformers would ignore it, and a window, in these families.
_SWITCHES = settings.FOREIGN_SWITCHES | {"attention_bias": (False,), "index_topk": (), "sliding_window": ()}
_NAMES = {
    "norm": "input_layernorm.weight",
    "query_norm": "self_attn.q_a_layernorm.weight",
    "entry_norm": "self_attn.kv_a_layernorm.weight",
    "out": "self_attn.o_proj.weight",
}


def deepseek_v3(checkpoint: Checkpoint) -> Model:
    """Its first layers have an MLP, and the others experts."""
    config = checkpoint.config
    layers, dense = settings.count(config, "num_hidden_layers", most=settings.MAX_LAYERS), config.first_k_dense_replace
    if type(dense) is not int or dense < 0:
        raise MonolaneError(f"first_k_dense_replace in the config must be a number of layers, not {dense!r}")
    return _decoder(checkpoint, [layer >= dense for layer in range(layers)])


def glm4_moe_lite(checkpoint: Checkpoint) -> Model:
    config = checkpoint.config
    layers, kinds = settings.count(config, "num_hidden_layers", most=settings.MAX_LAYERS), config.mlp_layer_types
    if len(kinds) != layers or not set(kinds) <= {"dense", "sparse"}:
        raise MonolaneError(f"mlp_layer_types in the config must say dense or sparse for each of {layers} layers")
    sparse, dense = [kind == "sparse" for kind in kinds], getattr(config, "first_k_dense_replace", None)
    if dense is not None and (type(dense) is not int or sparse != [layer >= dense for layer in range(layers)]):
        raise MonolaneError(
            f"first_k_dense_replace={dense!r} disagrees with mlp_layer_types, which transformers goes by"
        )
    return _decoder(checkpoint, sparse)


def mtp_modules(config: PreTrainedConfig, names: Collection[str]) -> MtpModules:
    """The head is stored as one more layer. The files count before the config, in which a user may have cut layers."""
    stored = [name.partition(".eh_proj.")[0] for name in names if ".eh_proj." in name]
    layer = min(stored, key=lambda name: (len(name), name), default=f"model.layers.{config.num_hidden_layers}")
    return MtpModules(
        embedding_norm=f"{layer}.enorm",
        hidden_norm=f"{layer}.hnorm",
        fc=f"{layer}.eh_proj",
        layers=(layer,),
        norm=f"{layer}.shared_head.norm",
    )


def mtp(model: Model, checkpoint: Checkpoint, modules: MtpModules) -> Drafter:
    """Its layer always has experts."""
    attention, experts = layer_stages(checkpoint, f"{modules.layer}.", sparse=True)
    attention = replace(attention, block=as_subclass(DraftLatentAttention, attention.block))
    return plain_mtp(model, modules, (attention, experts))


def _decoder(checkpoint: Checkpoint, sparse: Sequence[bool]) -> Model:
    settings.refuse_switches(checkpoint.config, _SWITCHES)
    layers = (layer_stages(checkpoint, f"{checkpoint.layers}{layer}.", each) for layer, each in enumerate(sparse))
    return with_ends(checkpoint, [stage for stages in layers for stage in stages])


def layer_stages(checkpoint: Checkpoint, prefix: str, sparse: bool) -> tuple[Stage, Stage]:
    """Those of the layer whose tensors' names start with `prefix`."""
    config = checkpoint.config
    attention = _attention_stage(_attention_of(config), prefix, bool(config.rope_interleave))
    feed_forward = deepseek_experts(checkpoint, prefix) if sparse else Stage(mlp_of(config), usual_names(Mlp, prefix))
    return attention, feed_forward


def _attention_of(config: PreTrainedConfig) -> LatentAttention:
    def size(key: str, most: float = math.inf) -> int:
        return settings.count(config, key, settings.TILE, most)

    heads = settings.count(config, "num_attention_heads", most=settings.MAX_HEADS)
    if (kv_heads := settings.count(config, "num_key_value_heads")) != heads:
        raise MonolaneError(
            f"latent attention needs num_key_value_heads ({kv_heads}) to be num_attention_heads ({heads})"
        )
    plain_dim, rope_dim = size("qk_nope_head_dim"), size("qk_rope_head_dim", _MAX_ROPE_DIM)
    return LatentAttention(
        hidden=size("hidden_size"),
        heads=heads,
        query_rank=None if config.q_lora_rank is None else size("q_lora_rank"),
        rank=size("kv_lora_rank", _MAX_RANK),
        plain_dim=plain_dim,
        rope_dim=rope_dim,
        value_dim=size("v_head_dim"),
        eps=settings.norm_eps(config),
        latent_eps=_LATENT_EPS,
        rope=rope_of(config, rope_dim),
        scale=_yarn_mscale(config) ** 2 / math.sqrt(plain_dim + rope_dim),
    )


def _yarn_mscale(config: PreTrainedConfig) -> float:
    """YaRN's factor on all dimensions of queries and keys. Its `attention_factor` is on the rotated ones only."""
    parameters = config.rope_parameters
    if parameters.get("rope_type", "default") == "default" or not parameters.get("mscale_all_dim"):
        return 1.0
    factor, strength = (
        settings.positive(parameters.get(key), f"the RoPE {key}") for key in ("factor", "mscale_all_dim")
    )
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _attention_stage(block: LatentAttention, prefix: str, neighbours: bool) -> Stage:
    """The block's RoPE turns neighbouring dimensions. If the checkpoint's does not, queries and keys are reordered."""
    module, parameters = f"{prefix}self_attn.", block.parameters()

    def rotating(name: str, rows: range, columns: int, head_rows: int) -> Stored:
        """A matrix with `head_rows` rows for each head, of which the last are the rotated dimensions."""
        heads = [rows[first : first + head_rows] for first in range(0, len(rows), head_rows)]
        turned = -block.rope_dim
        apart = tuple(part for head in heads for part in (head[:turned], head[turned::2], head[turned + 1 :: 2]))
        return Stored(f"{module}{name}.weight", (len(rows), columns), (rows,) if neighbours else apart)

    def excerpt(role: str, rows: range, *, transposed: bool = False) -> tuple[Stored]:
        shape, places = (block.heads * (block.plain_dim + block.value_dim), block.rank), (range(parameters[role].rows),)
        return (Stored(f"{module}kv_b_proj.weight", shape, places, excerpt=Excerpt(block.heads, rows, transposed)),)

    query_rows, entry_rows = parameters["down"].spans.values()
    query_dim = block.plain_dim + block.rope_dim
    layouts: dict[str, tuple[Stored, ...]] = {
        "keys": excerpt("keys", range(block.plain_dim), transposed=True),
        "values": excerpt("values", range(block.plain_dim, block.plain_dim + block.value_dim)),
    }
    if block.query_rank:
        query = Stored(f"{module}q_a_proj.weight", (block.query_rank, block.hidden), (query_rows,))
        layouts["queries"] = (rotating("q_b_proj", range(block.heads * query_dim), block.query_rank, query_dim),)
    else:
        query = rotating("q_proj", query_rows, block.hidden, query_dim)
    layouts["down"] = (query, rotating("kv_a_proj_with_mqa", entry_rows, block.hidden, len(entry_rows)))
    return Stage(block, {part: prefix + name for part, name in _NAMES.items()}, layouts=layouts)
