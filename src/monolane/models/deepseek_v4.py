"""DeepSeek-V4, in the names of its own files: compressed attention and experts, on a residual of four streams."""

from dataclasses import replace

import torch
from transformers import PreTrainedConfig

from monolane.blocks import CompressedAttention
from monolane.blocks.compressor import Compressor
from monolane.blocks.connections import STREAMS, HyperConnection
from monolane.blocks.indexer import MAX_CHOSEN, Indexer
from monolane.blocks.rope import Rope
from monolane.checkpoint.folder import Checkpoint
from monolane.errors import MonolaneError
from monolane.models import settings
from monolane.models.decoder import with_ends
from monolane.models.deepseek_experts import deepseek_experts
from monolane.models.model import Model, Stage, Stored
from monolane.models.rope import max_positions, named_rope_of

WINDOW_ONLY, INDEXED, COMPRESSED = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
_MAX_DIM = 512  # the kernel holds a head's sums in registers
_INDEX_DIMS = (16, 32, 64, 128)  # the kernel gives a head of the indexer to some lanes of one warp
_STRIDES = tuple(2**power for power in range(1, 9))
_SWITCHES = settings.FOREIGN_SWITCHES | {"attention_bias": (False,), "num_key_value_heads": (1,), "hc_mult": (STREAMS,)}
_MODULES = {
    "norm": "attn_norm",
    "query": "attn.wq_a",
    "entry": "attn.wkv",
    "query_norm": "attn.q_norm",
    "entry_norm": "attn.kv_norm",
    "queries": "attn.wq_b",
    "grouped": "attn.wo_a",
    "out": "attn.wo_b",
    "head_weights": "attn.indexer.weights_proj",
    "index_queries": "attn.indexer.wq_b",
}


def deepseek_v4(checkpoint: Checkpoint) -> Model:
    config, stages = checkpoint.config, []
    settings.refuse_switches(config, _SWITCHES)
    kinds = settings.layer_kinds(config, (WINDOW_ONLY, INDEXED, COMPRESSED))
    blocks = {kind: attention_of(config, kind) for kind in set(kinds)}
    if any(name.startswith("model.layers.") for name in checkpoint.names_on_the_hub or checkpoint.listed_names or ()):
        raise MonolaneError(
            "deepseek_v4 loads from DeepSeek's own files, and these tensors have transformers' names (model.layers...)"
        )
    for layer, (kind, experts) in enumerate(zip(kinds, config.mlp_layer_types, strict=True)):
        stages += layer_stages(checkpoint, f"layers.{layer}.", blocks[kind], hashed=experts == "hash_moe")
    return with_ends(checkpoint, [*stages, connection_stage(config, "hc_head", writes=False)])


def layer_stages(checkpoint: Checkpoint, prefix: str, attention: CompressedAttention, *, hashed: bool) -> list[Stage]:
    """Those of the layer whose tensors' names start with `prefix`."""
    return [
        connection_stage(checkpoint.config, f"{prefix}hc_attn"),
        _attention_stage(attention, prefix),
        connection_stage(checkpoint.config, f"{prefix}hc_ffn"),
        deepseek_experts(checkpoint, prefix, hashed=hashed, published=True),
    ]


def connection_stage(config: PreTrainedConfig, prefix: str, *, writes: bool = True) -> Stage:
    rounds, floor = settings.count(config, "hc_sinkhorn_iters"), settings.positive(config.hc_eps, "hc_eps")
    block = HyperConnection(config.hidden_size, settings.norm_eps(config), writes, rounds, floor)
    names = {"mixer": f"{prefix}_fn", "base": f"{prefix}_base", "scale": f"{prefix}_scale"}
    mixer = Stored(names["mixer"], (block.outputs, STREAMS * block.hidden), block.mixer_places(), dtype=torch.float32)
    return Stage(block, names, layouts={"mixer": (mixer,)})


def attention_of(config: PreTrainedConfig, kind: str) -> CompressedAttention:
    dim = settings.count(config, "head_dim", settings.TILE, _MAX_DIM)
    heads, groups = settings.count(config, "num_attention_heads"), settings.count(config, "o_groups")
    if heads % groups:
        raise MonolaneError(f"num_attention_heads ({heads}) is not a multiple of o_groups ({groups})")
    block = CompressedAttention(
        hidden=settings.count(config, "hidden_size", settings.TILE),
        heads=heads,
        dim=dim,
        query_rank=settings.count(config, "q_lora_rank", settings.TILE),
        groups=groups,
        group_rank=settings.count(config, "o_lora_rank", settings.TILE),
        window=settings.count(config, "sliding_window", most=max_positions(config)),
        eps=settings.norm_eps(config),
        rope=_rope_of(config, "main" if kind == WINDOW_ONLY else "compress", dim),
    )
    if kind == WINDOW_ONLY:
        return block
    stride = config.compress_rates.get(kind)
    if type(stride) is not int or stride not in _STRIDES:
        raise MonolaneError(f"compress_rates must give {kind} a power of two from 2 to {_STRIDES[-1]}, not {stride!r}")
    pooling = Compressor("compressed", dim, stride, block.eps, block.rope, gated=True, gathered=True)
    if kind == COMPRESSED:
        return replace(block, compressor=pooling)
    pooling = replace(pooling, overlaps=True)
    return replace(block, compressor=pooling, indexer=_indexer_of(config, pooling))


def _rope_of(config: PreTrainedConfig, name: str, dim: int) -> Rope:
    rope = named_rope_of(config, name, dim)
    if len(rope.frequencies) % 2:
        raise MonolaneError(f"qk_rope_head_dim must be a multiple of 4, not {2 * len(rope.frequencies)}")
    if rope.magnitude != 1:  # queries are normalised after their rotation here, and before it in transformers
        raise MonolaneError(f"a RoPE attention_factor of {rope.magnitude} is not supported in a deepseek_v4 config")
    return rope


def _indexer_of(config: PreTrainedConfig, pooling: Compressor) -> Indexer:
    dim, turned = settings.count(config, "index_head_dim"), 2 * len(pooling.rope.frequencies)
    if dim not in _INDEX_DIMS or dim < turned:
        raise MonolaneError(f"index_head_dim must be one of {_INDEX_DIMS}, and at least qk_rope_head_dim, not {dim}")
    heads = settings.count(config, "index_n_heads", 4, most=config.hidden_size // 2)
    chosen = settings.count(config, "index_topk", most=MAX_CHOSEN)
    keys = replace(pooling, name="keys", dim=dim, gathered=False)
    return Indexer(keys, heads, chosen, max_positions(config), weighted=True)


def _attention_stage(block: CompressedAttention, prefix: str) -> Stage:
    names = {part: f"{prefix}{module}.weight" for part, module in _MODULES.items()}
    layouts: dict[str, tuple[Stored, ...]] = {}
    for compressor, module in ((block.compressor, "attn"), (block.indexer and block.indexer.keys, "attn.indexer")):
        if compressor:
            own, module = compressor.name, f"{prefix}{module}.compressor"
            parts = {"values": "wkv.weight", "gates": "wgate.weight", "norm": "norm.weight", "gate_bias": "ape"}
            names |= {f"{own}_{part}": f"{module}.{name}" for part, name in parts.items()}
            shape, places = (compressor.stride, compressor.width), range(compressor.stride * compressor.width)
            layouts[f"{own}_gate_bias"] = (Stored(f"{module}.ape", shape, (places,)),)
    return Stage(block, names | {"sinks": f"{prefix}attn.attn_sink"}, layouts=layouts)
