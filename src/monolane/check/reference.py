"""The independent oracle: transformers' own model classes, or ours for Laneformer, on a checkpoint's weights."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

from monolane.check.adapter import Adapter
from monolane.check.deepseek_v4 import DeepseekV4Adapter
from monolane.check.fp8_cache import RoundingCache, rounding_of
from monolane.check.qwen4 import Qwen4Adapter
from monolane.check.routing import RouterHook, reroute
from monolane.checkpoint.folder import Checkpoint
from monolane.checkpoint.lanes import BY_COLUMNS
from monolane.checkpoint.names import EXPERT_TABLE
from monolane.errors import MonolaneError
from monolane.laneformer import LaneformerConfig, LaneformerForCausalLM
from monolane.weights.codes import weights_of
from monolane.weights.quantize import in_format

_ROUTER_BUFFERS = ("e_score_correction_bias", EXPERT_TABLE)  # weights that transformers does not hold as parameters
_ADAPTERS: dict[str, Adapter] = {
    "deepseek_v4": DeepseekV4Adapter(),
    **dict.fromkeys(("qwen4_text", "qwen4_exp_text", "qwen4_moe_text"), Qwen4Adapter()),
}
_IN_PIECES = "monolane_in_pieces"
_PIECE_QUERIES = 1024  # a mask, and at worst the scores of every head, have this many rows however long the context
_SINK_PIECES = 8  # SDPA knows no sinks, so their pieces are smaller: every head's scores are held, several times
# cuDNN is left out because it builds a plan for each new shape, and every piece has one.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def adapter_for(checkpoint: Checkpoint) -> Adapter:
    return _ADAPTERS.get(checkpoint.config.model_type, Adapter())


@contextmanager
def memory_for_transformers() -> Iterator[None]:
    """Explains a lack of GPU memory inside the block."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise MonolaneError("transformers does not fit on the GPU beside the engine: use a shorter context") from error


def load_model(checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> Any:
    """The whole model as `from_pretrained` would give it, with SDPA if it can. Random weights are the engine's own."""
    model = empty_model(checkpoint, dtype, device)
    for name, module in model.named_modules():
        fill(module, name, checkpoint, device)
    adapter_for(checkpoint).hold_tables(model)
    return model


def reference_logits(
    checkpoint: Checkpoint,
    tokens: Sequence[int],
    positions: int,
    dtype: torch.dtype,
    device: torch.device,
    on_routing: RouterHook | None = None,
) -> Tensor:
    """FP32 [positions, vocab]: the logits from which each of the last `positions` tokens was to be predicted."""
    model = _streaming_model(checkpoint, dtype, device, on_routing)
    with oracle_mode():
        ids = torch.tensor([list(tokens[:-1])], device=device)
        logits: Tensor = model(*_inputs(checkpoint, ids), use_cache=False, logits_to_keep=positions).logits
    return logits[0].float()


def reference_states(
    checkpoint: Checkpoint,
    tokens: Sequence[int],
    taps: Sequence[int] | None,
    dtype: torch.dtype,
    device: torch.device,
    on_routing: RouterHook | None = None,
) -> Tensor:
    """A row for each token: the inputs of the layers `taps` side by side, or without any the last norm's output.

    Of several streams, a tap takes what that family's drafters read, and without any the row has all streams.
    """
    decoder = _streaming_model(checkpoint, dtype, device, on_routing).model
    states: dict[int | None, Tensor] = {}
    for tap in taps or (None,):
        adapter_for(checkpoint).hook_tap(decoder, tap, partial(states.__setitem__, tap))
    with oracle_mode():
        decoder(*_inputs(checkpoint, torch.tensor([list(tokens)], device=device)), use_cache=False)
    return torch.cat([states[tap][0].flatten(1) for tap in taps or (None,)], dim=1)


def _inputs(checkpoint: Checkpoint, ids: Tensor) -> tuple[Tensor, None, None, RoundingCache | None]:
    """A model's first arguments. The cache goes by position, since its name depends on transformers' version."""
    cache = RoundingCache(checkpoint.config, rounding_of(checkpoint, checkpoint.body)) if checkpoint.fp8_cache else None
    return ids, None, None, cache


@contextmanager
def oracle_mode() -> Iterator[None]:
    """No gradients, and FP32 products that really are FP32."""
    with memory_for_transformers(), torch.no_grad(), _without_tf32(), sdpa_kernel(_ATTENTION_KERNELS):
        yield


def hook_routers(model: nn.Module, checkpoint: Checkpoint, hook: RouterHook) -> None:
    for name, module in model.named_modules():
        if name.endswith(("mlp.gate", "mlp.router")):
            module.register_forward_hook(partial(reroute, hook))
        elif name.endswith(".indexer"):
            adapter_for(checkpoint).hook_indexer(module, hook)


def _streaming_model(
    checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, on_routing: RouterHook | None
) -> Any:
    """A weight is on the device only while its module runs, so a model of any depth fits beside the engine."""
    AttentionInterface.register(_IN_PIECES, _attend_in_pieces)
    AttentionMaskInterface.register(_IN_PIECES, lambda mask_function, **_: mask_function)
    attention = adapter_for(checkpoint).attention() or _IN_PIECES
    model = empty_model(checkpoint, dtype, device, attn_implementation=attention, experts_implementation="eager")
    if on_routing:
        hook_routers(model, checkpoint, on_routing)
    for name, module in model.named_modules():
        # DeltaNet reads its convolution's weight without running that module.
        user = model.get_submodule(name.removesuffix(".conv1d"))
        user.register_forward_pre_hook(lambda *_, module=module, name=name: fill(module, name, checkpoint, device))
        user.register_forward_hook(lambda *_, module=module: _release(module))
    return model


def empty_model(checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, **implementations: str) -> Any:
    config = copy.deepcopy(checkpoint.config)
    if isinstance(config, LaneformerConfig):  # its attention is its own, and keeps no table
        with torch.device("meta"):
            return LaneformerForCausalLM(config).to(dtype).eval()
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, **implementations)
    # RoPE's frequencies are worked out and not loaded, and they stay in FP32 whatever the weights' type.
    for owner in [module for module in model.modules() if hasattr(module, "rotary_emb")]:
        owner.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    adapter_for(checkpoint).complete(model, checkpoint, device)
    return model.eval()


def fill(module: nn.Module, prefix: str, checkpoint: Checkpoint, device: torch.device) -> None:
    """Loads the parameters that are the module's own, and not its children's.

    Quantised ones get the engine's own codes, dequantised. Each module gets a copy, so a packed head is no longer tied.
    """
    if prefix.startswith("model.") and not (checkpoint.body and prefix.startswith(checkpoint.body)):
        prefix = checkpoint.body + prefix.removeprefix("model.")
        prefix = prefix.replace(f"{checkpoint.body}layers.", checkpoint.layers, 1)
    elif prefix == "lm_head":
        prefix = checkpoint.tables[1].removesuffix(".weight")
    for role, buffer in list(module.named_buffers(recurse=False)):
        if role in _ROUTER_BUFFERS:  # they keep their bits, whatever the model's type
            slabs = checkpoint.tensors.slabs(stored_name(checkpoint, f"{prefix}.{role}"), tuple(buffer.shape), device)
            setattr(module, role, torch.cat([weights_of(slab) for slab in slabs]))
    for role, empty in list(module.named_parameters(recurse=False)):
        by_lane = empty.ndim == 3 and isinstance(checkpoint.config, LaneformerConfig)
        by_columns = by_lane and f"{prefix}.{role}".endswith(BY_COLUMNS)
        flat = empty.transpose(0, 1).flatten(1) if by_columns else empty.flatten(0, 1) if by_lane else empty
        values = torch.empty(flat.shape, dtype=empty.dtype, device=device)
        if prefix.endswith(".experts"):
            parts = _expert_parts(prefix, role, values, checkpoint.config.model_type == "gpt_oss")
        else:
            parts = {f"{prefix}.{role}": values[None]}
        for own_name, stack in parts.items():
            name = stored_name(checkpoint, own_name)
            shape, first = (len(stack) * stack.shape[1], *stack.shape[2:]), 0
            looked_up = isinstance(module, nn.Embedding)
            format = None if looked_up else adapter_for(checkpoint).format_of(checkpoint, name, shape)
            for slab in in_format(checkpoint.tensors.slabs(name, shape, device), format):
                rows = torch.arange(first, first + len(slab), device=device)
                stack[rows // stack.shape[1], rows % stack.shape[1]] = weights_of(slab).to(values.dtype)
                first += len(slab)
        values = torch.stack(values.chunk(len(empty), dim=1)) if by_columns else values.view(empty.shape)
        setattr(module, role, nn.Parameter(values, requires_grad=False))


def _expert_parts(prefix: str, role: str, fused: Tensor, gpt_oss: bool) -> dict[str, Tensor]:
    """Views of one of transformers' fused parameters, each [expert, row, ...], by the names of their tall tensors."""
    kind = "bias" if role.endswith("_bias") else "weight"
    fused = fused.mT if gpt_oss and kind == "weight" else fused
    if role.startswith("down"):
        return {f"{prefix}.*.down_proj.{kind}": fused}
    gate, up = (fused[:, 0::2], fused[:, 1::2]) if gpt_oss else fused.chunk(2, dim=1)
    return {f"{prefix}.*.gate_proj.{kind}": gate, f"{prefix}.*.up_proj.{kind}": up}


def stored_name(checkpoint: Checkpoint, name: str) -> str:
    """Of two tied tables, one that the files lack takes the other's values."""
    name, tables = adapter_for(checkpoint).stored_name(name), checkpoint.tables
    if name not in tables or not checkpoint.config.tie_word_embeddings:
        return name
    stored = checkpoint.files.names if checkpoint.files else tables[:1]
    return next(table for table in (name, *tables) if table in stored)


def _release(module: nn.Module) -> None:
    for role, values in list(module.named_parameters(recurse=False)):
        setattr(module, role, nn.Parameter(values.to("meta"), requires_grad=False))


def _attend_in_pieces(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Callable[..., Tensor], **more: Any
) -> tuple[Tensor, None]:
    """Transformers' attention on a few queries at a time. Their mask comes from its own rule, window included."""
    index = torch.arange(key.shape[2], device=key.device)
    pieces = []
    sinks = hasattr(module, "sinks")
    step = _PIECE_QUERIES // _SINK_PIECES if sinks else _PIECE_QUERIES
    attend: Callable[..., tuple[Tensor, Any]] = eager_attention_forward if sinks else sdpa_attention_forward
    for start in range(0, len(index), step):
        end = start + step
        mask = attention_mask(0, 0, index[None, None, start:end, None], index[None, None, None, :end])
        piece = (query[:, :, start:end], key[:, :, :end], value[:, :, :end])
        pieces.append(attend(module, *piece, mask.to(query.dtype).log() if sinks else mask, **more)[0])
    return torch.cat(pieces, dim=1), None


@contextmanager
def _without_tf32() -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
