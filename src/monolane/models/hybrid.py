"""The decoder of Qwen3-Next and Qwen3.5, in which most layers have Gated DeltaNet in place of attention.

Much of what sets them apart is undone while loading, so the blocks need not know of it: rows that are stored head by
head, RoPE over a part of each head, and norms that multiply by one more than their weights.
"""

from collections.abc import Callable, Collection
from dataclasses import replace

from transformers import PreTrainedConfig

from monolane.blocks import Attention, DeltaNet, Experts
from monolane.blocks.deltanet import HISTORY
from monolane.blocks.draft_attention import DraftAttention
from monolane.blocks.experts import SharedExpert
from monolane.blocks.router import Router
from monolane.checkpoint.folder import Checkpoint
from monolane.errors import MonolaneError
from monolane.models import settings
from monolane.models.decoder import attention_of, layer_stage, mlp_of, usual_names, with_ends
from monolane.models.draft_stages import MtpModules, as_subclass, in_layer, plain_mtp
from monolane.models.experts import experts_stage, width_apart
from monolane.models.model import Drafter, Model, Stage, Stored
from monolane.models.rope import partial_rope_of

_MAX_STATE_DIM = 128  # of a head's keys and of its values
_SWITCHES = settings.FOREIGN_SWITCHES | {"attn_output_gate": (True,)}


def hybrid_decoder(
    checkpoint: Checkpoint,
    sparse: Callable[[int], bool],
    *,
    by_key_head: bool,
    attention_types: tuple[str, ...] = ("full_attention",),
    output_gates: tuple[str, ...] = ("silu", "swish"),
) -> Model:
    """`sparse` says whether a layer has experts. With `by_key_head`, DeltaNet's inputs are two tensors, not four."""
    config = checkpoint.config
    settings.refuse_switches(config, _SWITCHES | {"output_gate_type": output_gates})
    bias = config.attention_bias
    rope, turned = partial_rope_of(config, settings.head_dim(config))
    attention = replace(attention_of(config, rope), qkv_bias=bias, out_bias=bias, qk_norm=True, gated=True)
    deltanet = _deltanet_of(config, attention.hidden, attention.eps)
    kinds = settings.layer_kinds(config, (*attention_types, "linear_attention"))
    if set(kinds) == {"linear_attention"}:
        raise MonolaneError("a model in which no layer is full_attention is not supported")

    stages = []
    for layer, kind in enumerate(kinds):
        if kind in attention_types:
            stages.append(_attention_stage(attention, layer_stage(checkpoint, layer, attention), turned))
        else:
            stages.append(_deltanet_stage(deltanet, f"{checkpoint.body}layers.{layer}.", by_key_head))
        if sparse(layer):
            prefix = f"{checkpoint.body}layers.{layer}."
            stages.append(_experts_stage(checkpoint, prefix, attention.hidden, attention.eps))
        else:
            stages.append(layer_stage(checkpoint, layer, mlp_of(config)))
    model = with_ends(checkpoint, stages)
    return replace(model, stages=tuple(map(with_whole_gains, model.stages)))


def mtp_modules(config: PreTrainedConfig, names: Collection[str]) -> MtpModules:
    return MtpModules(
        embedding_norm="mtp.pre_fc_norm_embedding",
        hidden_norm="mtp.pre_fc_norm_hidden",
        fc="mtp.fc",
        layers=("mtp.layers.0",),
        norm="mtp.norm",
        gain_offset=1.0,
    )


def mtp(model: Model, checkpoint: Checkpoint, modules: MtpModules) -> Drafter:
    """Its layer is built as the model's last with full attention is."""
    last = max(index for index, stage in enumerate(model.stages) if isinstance(stage.block, Attention))
    attention, feed_forward = (in_layer(stage, modules.layer) for stage in model.stages[last : last + 2])
    block = as_subclass(DraftAttention, attention.block, autoregressive=True)
    layouts = {**attention.layouts, "context_norm": attention.stored("norm")}
    return plain_mtp(model, modules, (replace(attention, block=block, layouts=layouts), feed_forward))


def _deltanet_of(config: PreTrainedConfig, hidden: int, eps: float) -> DeltaNet:
    key_heads, value_heads = (
        settings.count(config, f"linear_num_{kind}_heads", most=settings.MAX_HEADS) for kind in ("key", "value")
    )
    if value_heads % key_heads:
        raise MonolaneError(
            f"linear_num_value_heads ({value_heads}) is not a multiple of linear_num_key_heads ({key_heads})"
        )
    key_dim, value_dim = (
        settings.count(config, f"linear_{kind}_head_dim", settings.TILE, _MAX_STATE_DIM) for kind in ("key", "value")
    )
    taps = settings.count(config, "linear_conv_kernel_dim", most=HISTORY)
    sigmoid_gate = getattr(config, "output_gate_type", None) == "sigmoid"
    return DeltaNet(hidden, key_heads, value_heads, key_dim, value_dim, taps, eps, sigmoid_gate)


def _experts_stage(checkpoint: Checkpoint, layer: str, hidden: int, eps: float) -> Stage:
    config, names = checkpoint.config, usual_names(Experts, layer, router="gate")
    names |= {f"shared_{part}": f"{layer}mlp.shared_expert.{part}_proj.weight" for part in ("gate", "up", "down")}
    names["shared_router"] = f"{layer}mlp.shared_expert_gate.weight"
    normalised = config.model_type.startswith("qwen3_5") or config.norm_topk_prob  # Qwen3.5 has no such switch
    router = Router(*settings.experts(config, shared=1), normalised=normalised)
    width = settings.count(config, "moe_intermediate_size", settings.TILE)
    shared_width = settings.count(config, "shared_expert_intermediate_size", settings.TILE)
    shared = SharedExpert(gated=True, apart_width=width_apart(checkpoint, names, hidden, width, shared_width))
    return experts_stage(Experts(hidden, width, router, eps, shared=shared), names)


def _attention_stage(block: Attention, stage: Stage, turned: int) -> Stage:
    """A stored head has its `turned` dimensions first, and a query's has its gates behind it.

    Our RoPE pairs i with i + head_dim / 2. Scores do not change if queries and keys are reordered alike.
    """
    dim, half, pairs = block.head_dim, block.head_dim // 2, turned // 2
    queries, keys = block.heads * dim, block.kv_heads * dim

    def head(first: int) -> tuple[range, ...]:
        ranges = ((0, pairs), (half, half + pairs), (pairs, half), (half + pairs, dim))
        return tuple(range(first + start, first + end) for start, end in ranges)

    gates = queries + 2 * keys
    places = {
        "q": tuple(rows for at in range(0, queries, dim) for rows in (*head(at), range(gates + at, gates + at + dim))),
        "k": tuple(rows for at in range(queries, queries + keys, dim) for rows in head(at)),
        "v": (range(queries + keys, gates),),
    }
    layouts = {
        "qkv": tuple(_rows(stage.names[part], ranges, block.hidden) for part, ranges in places.items()),
        "qkv_bias": tuple(_rows(stage.names[f"{part}_bias"], ranges) for part, ranges in places.items()),
        **{role: (_rows(stage.names[role], head(0)),) for role in ("q_norm", "k_norm")},
    }
    return replace(stage, layouts=layouts)


def _deltanet_stage(block: DeltaNet, layer: str, by_key_head: bool) -> Stage:
    module, parameters = f"{layer}linear_attn.", block.parameters()
    own = {"a_log": "A_log", "dt_bias": "dt_bias", "out_norm": "norm.weight", "out": "out_proj.weight"}
    own |= {part: f"in_proj_{part}.weight" for part in ("b", "a")}
    names = {"norm": f"{layer}input_layernorm.weight"} | {part: module + name for part, name in own.items()}
    conv = Stored(f"{module}conv1d.weight", (block.channels, 1, block.taps), (range(parameters["conv"].rows),))
    layouts: dict[str, tuple[Stored, ...]] = {"conv": (conv,)}
    if by_key_head:
        for role in ("qkvz", "ba"):
            spans, heads = parameters[role].spans.values(), block.key_heads
            ranges = (
                span[len(span) * i // heads : len(span) * (i + 1) // heads] for i in range(heads) for span in spans
            )
            layouts[role] = (_rows(f"{module}in_proj_{role}.weight", tuple(ranges), block.hidden),)
    else:
        layouts["qkvz"] = (
            _rows(f"{module}in_proj_qkv.weight", (range(block.channels),), block.hidden),
            _rows(f"{module}in_proj_z.weight", (parameters["qkvz"].spans["z"],), block.hidden),
        )
    return Stage(block, names, layouts=layouts)


def with_whole_gains(stage: Stage) -> Stage:
    """Every norm but DeltaNet's own is stored as its gain less one."""
    roles = [role for role in stage.parameters if role.endswith("norm") and role != "out_norm"]
    whole: dict[str, tuple[Stored, ...]] = {
        role: tuple(replace(stored, offset=1.0) for stored in stage.stored(role)) for role in roles
    }
    return replace(stage, layouts={**stage.layouts, **whole})


def _rows(name: str, ranges: tuple[range, ...], columns: int | None = None) -> Stored:
    rows = sum(map(len, ranges))
    return Stored(name, (rows,) if columns is None else (rows, columns), ranges)
