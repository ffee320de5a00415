"""The text part of Qwen4: the hybrid decoder on four residual streams, with indexed attention and an n-gram layer."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from transformers import PreTrainedConfig

from monolane.blocks import Attention, Experts, Head, Mlp
from monolane.blocks.compressor import Compressor
from monolane.blocks.connections import STREAMS, GatedConnection
from monolane.blocks.deltanet import DeltaNet
from monolane.blocks.draft_attention import DraftIndexedAttention
from monolane.blocks.indexed_attention import MAX_BUDGET, IndexedAttention
from monolane.blocks.indexer import MAX_CHOSEN, Indexer
from monolane.blocks.rope import Rope
from monolane.checkpoint.folder import Checkpoint
from monolane.errors import MonolaneError
from monolane.models import hybrid, settings
from monolane.models.draft_stages import MtpModules, as_subclass, in_layer, streams_mtp
from monolane.models.hybrid import hybrid_decoder, with_whole_gains
from monolane.models.model import Drafter, Model, Stage, Stored
from monolane.models.ngram import ngram_stages
from monolane.models.rope import max_positions, partial_rope_of

_INDEXED = ("indexed_attention", "qwen_sparse_attention")  # as transformers' versions call such a layer
_CONNECTIONS = ("attn_hyper_connection", "mlp_hyper_connection")  # before a layer's two blocks
_OUTPUT_GATES = ("silu", "swish", "sigmoid")  # of DeltaNet
_INDEX_DIMS = (16, 32, 64, 128, 256)
_STRIDES = (2, 4, 8)


def dense(checkpoint: Checkpoint) -> Model:
    return _describe(checkpoint, sparse=False)


def with_experts(checkpoint: Checkpoint) -> Model:
    """Qwen4-35B-A3B and Qwen3.8-Flash-Next."""
    return _describe(checkpoint, sparse=True)


def _describe(checkpoint: Checkpoint, *, sparse: bool) -> Model:
    config = checkpoint.config
    settings.refuse_switches(config, {"hc_count": (STREAMS,), "indexer_kv_heads": (1,)})
    indexer, rank = _indexer_of(config), settings.count(config, "hc_lowrank", settings.TILE)
    ngram_layers = getattr(config, "ple_layer_ids", None) or []
    if ngram_layers and not sparse:
        raise MonolaneError(f"ple_layer_ids={ngram_layers!r} is not supported in a {config.model_type} config")
    plain = hybrid_decoder(
        checkpoint, lambda _: sparse, by_key_head=False, attention_types=_INDEXED, output_gates=_OUTPUT_GATES
    )
    (embedding, *blocks, head), body = plain.stages, checkpoint.body
    connection = GatedConnection(plain.head.hidden, plain.head.eps, True, rank)

    def stages() -> Iterator[Stage]:
        yield embedding
        for index, stage in enumerate(map(_without_norm, blocks)):
            layer, place = divmod(index, len(_CONNECTIONS))
            prefix = f"{body}layers.{layer}."
            if place == 0 and layer + 1 in ngram_layers:
                yield from ngram_stages(checkpoint, f"{prefix}ple.", ngram_layers.index(layer + 1))
            yield connection_stage(connection, f"{prefix}{_CONNECTIONS[place]}.")
            yield (
                _indexed(stage, indexer, f"{prefix}self_attn.indexer.") if isinstance(stage.block, Attention) else stage
            )
        yield connection_stage(replace(connection, writes=False), f"{body}hyper_connection_mixer.")
        yield _without_norm(head)

    own = tuple(stages())
    # A connection gives each layer its input. The one before the head counts as a further layer's.
    connections = [index for index, stage in enumerate(own) if isinstance(stage.block, GatedConnection)]
    return replace(plain, stages=own, layer_inputs=tuple(connections[:: len(_CONNECTIONS)]))


def mtp_modules(config: PreTrainedConfig, names: Collection[str]) -> MtpModules:
    usual = hybrid.mtp_modules(config, names)
    return replace(usual, fc="mtp.fc_hidden", embedding_fc="mtp.fc_embedding", norm="mtp.hyper_connection_mixer")


def mtp(model: Model, checkpoint: Checkpoint, modules: MtpModules) -> Drafter:
    """Its layer is built as the model's last with attention is. One norm takes all streams, as in vLLM and SGLang."""
    config = checkpoint.config
    settings.refuse_switches(config, {"mtp_use_dedicated_embeddings": (False,)})
    if not isinstance(own := getattr(config, "mtp", None) or {}, dict):
        raise MonolaneError(f"mtp in the config must be a JSON object, not {own!r}")
    if own.get("mtp_use_hidden_state_from_layer") is not None:
        raise MonolaneError("an MTP head with mtp_use_hidden_state_from_layer is not supported")
    last = max(index for index, stage in enumerate(model.stages) if isinstance(stage.block, IndexedAttention))
    before, attention, *rest = (in_layer(stage, modules.layer) for stage in model.stages[last - 1 : last + 3])
    indexer, mixer = _indexer_of(config), model.stages[-2].block
    indexer = replace(indexer, keys=replace(indexer.keys, drafter=True))
    attention = replace(attention, block=as_subclass(DraftIndexedAttention, attention.block, indexer=indexer))
    assert isinstance(mixer, GatedConnection)
    layer = (before, attention, *rest, connection_stage(mixer, f"{modules.norm}."))
    return streams_mtp(model, modules, layer, one_norm=True)


def connection_stage(block: GatedConnection, module: str) -> Stage:
    own = {
        "norm": "hc_norm",
        "down": "input_mix_weight_down",
        "up": "input_mix_weight_up",
        "write": "block_inject_weight",
    }
    return with_whole_gains(Stage(block, {part: f"{module}{name}.weight" for part, name in own.items()}))


def _without_norm(stage: Stage) -> Stage:
    """The connection before it takes the norm's place."""
    assert isinstance(stage.block, Attention | DeltaNet | Experts | Mlp | Head)
    return replace(stage, block=replace(stage.block, normed=False))


def _indexer_of(config: PreTrainedConfig) -> Indexer:
    heads = settings.count(config, "indexer_n_heads", most=settings.MAX_HEADS)
    dim, stride = settings.count(config, "indexer_head_dim"), settings.count(config, "indexer_compress_ratio")
    settings.refuse_switches(config, {"indexer_head_dim": _INDEX_DIMS, "indexer_compress_ratio": _STRIDES})
    budget = settings.count(config, "indexer_budget", stride, min(MAX_BUDGET, stride * MAX_CHOSEN))
    rope, turned = partial_rope_of(config, settings.head_dim(config))
    if turned % 4:
        raise MonolaneError(f"the indexer needs RoPE over a multiple of 4 dimensions, not {turned}")
    rope = Rope(rope.frequencies[: turned // 2], rope.magnitude)
    keys = Compressor("index_keys", dim, stride, settings.norm_eps(config), rope)
    return Indexer(keys, heads, budget // stride, max_positions(config), normed=True)


def _indexed(stage: Stage, indexer: Indexer, module: str) -> Stage:
    """A stored head of the indexer turns dimension i with i + pairs. Ours turn neighbours, among their last."""
    block = as_subclass(IndexedAttention, stage.block, indexer=indexer)
    dim, rows = indexer.keys.dim, block.parameters()["index"].rows
    still = dim - 2 * len(indexer.keys.rope.frequencies)

    def head(first: int) -> tuple[range, ...]:
        return (
            range(first + still, first + dim, 2),
            range(first + still + 1, first + dim, 2),
            range(first, first + still),
        )

    places = tuple(each for first in range(0, rows, dim) for each in head(first))
    layouts = {
        "index": (Stored(f"{module}index_qk_proj.weight", (rows, block.hidden), places),),
        "index_query_norm": (Stored(f"{module}q_layernorm.weight", (dim,), head(0), offset=1.0),),
        "index_keys_norm": (Stored(f"{module}k_layernorm.weight", (dim,), head(0), offset=1.0),),
    }
    return replace(stage, block=block, layouts={**stage.layouts, **layouts})
