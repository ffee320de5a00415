"""A model with a learned drafter: the checkpoint's own MTP head, or a DFlash, DFlash 2 or DSpark one."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from monolane.blocks import Attention, Embedding, LatentAttention, Mlp
from monolane.blocks.draft_heads import DraftHead, MarkovHead, SelectorHead
from monolane.blocks.drafts import ConvIn, ConvOut, DraftAttention, DraftLatentAttention, MtpInput, TapInput
from monolane.checkpoint.drafter import EMBEDDING, HEAD, DraftCheckpoint
from monolane.checkpoint.folder import Checkpoint
from monolane.checkpoint.mtp import MtpModules
from monolane.checkpoint.source import Band, TensorSource
from monolane.errors import MonolaneError
from monolane.models import deepseek, settings, with_formats, with_fp8_cache
from monolane.models.decoder import attention_of, mlp_of, usual_names
from monolane.models.model import Drafter, Model, Stage, Stored
from monolane.models.rope import rope_of
from monolane.weights.codes import Slab
from monolane.weights.formats import Format

_DRAFTER = "drafter."  # goes before the names of a separate drafter's tensors
_LAYER = re.compile(r"^.*layers\.\d+\.")
_LAYER_BLOCKS = 2
_MAX_CONV_TAPS = 8  # a draft has no more rows
# Each layer has its own copy of this small tensor. Then all layers are laid out alike, and share their code.
_CONTEXT_NORM = "context_norm.weight"
# An MTP head reads its table once for each draft, so that has only so many rows: BPE's first tokens, which are the most
# frequent, and the last ids, which are the control tokens. The others are never drafted.
_MTP_ROWS = 1 << 17
_MTP_LAST_ROWS = 1 << 10


def require_mtp(checkpoint: Checkpoint) -> MtpModules:
    if checkpoint.mtp is None:
        raise MonolaneError(f"{checkpoint.name} has no MTP head: name a draft_model, or leave speculate unset")
    return checkpoint.mtp


def with_mtp(model: Model, checkpoint: Checkpoint) -> Model:
    modules = require_mtp(checkpoint)
    is_latent = isinstance(model.stages[1].block, LatentAttention)
    layer = _latent_mtp_layer(checkpoint, modules.layer) if is_latent else _hybrid_mtp_layer(model, modules.layer)

    def gains(module: str) -> tuple[Stored]:
        return (Stored(f"{module}.weight", (hidden,), (range(hidden),), offset=modules.gain_offset),)

    hidden, eps = model.head.hidden, model.head.eps
    norms = {"model_norm": model.stages[-1].stored("norm"), "drafter_norm": gains(modules.norm)}
    norms |= {"embedding_norm": gains(modules.embedding_norm), "hidden_norm": gains(modules.hidden_norm)}
    own = [Stage(MtpInput(hidden, eps), {"fc": f"{modules.fc}.weight"}, layouts=norms), *layer]
    for stage in own:
        for role in stage.block.parameters():
            for stored in stage.stored(role):
                checkpoint.tensors.check(stored.name, stored.shape)
    rows = min(model.vocab, _MTP_ROWS)
    skipped = range(rows - _MTP_LAST_ROWS, model.vocab - _MTP_LAST_ROWS) if rows < model.vocab else range(0)
    head = Stage(DraftHead(rows=rows, all_rows=rows, hidden=hidden, eps=eps), {}, layouts={"norm": gains(modules.norm)})
    head = _with_models_table(head, model, checkpoint, skipped)
    ids = (*range(skipped.start), *range(skipped.stop, model.vocab)) if skipped else None
    stages = (model.stages[0], *(with_formats(stage, checkpoint.format_of) for stage in own), head)
    return replace(model, drafter=Drafter(kind="mtp", stages=stages, taps=(len(model.stages) - 2,), token_ids=ids))


def _latent_mtp_layer(checkpoint: Checkpoint, layer: str) -> tuple[Stage, Stage]:
    """It always has experts."""
    attention, experts = deepseek.layer_stages(checkpoint, f"{layer}.", sparse=True)
    block = DraftLatentAttention(**{each.name: getattr(attention.block, each.name) for each in fields(LatentAttention)})
    return replace(attention, block=block), experts


def _hybrid_mtp_layer(model: Model, layer: str) -> tuple[Stage, Stage]:
    """It is built as the model's last layer with full attention is."""

    def renamed(stage: Stage) -> Stage:
        layouts = {
            role: tuple(replace(each, name=_LAYER.sub(f"{layer}.", each.name)) for each in stage.stored(role))
            for role in stage.block.parameters()
        }
        return Stage(stage.block, {}, layouts=layouts)

    last = max(index for index, stage in enumerate(model.stages) if isinstance(stage.block, Attention))
    attention, feed_forward = map(renamed, model.stages[last : last + _LAYER_BLOCKS])
    layouts = {**attention.layouts, "context_norm": attention.stored("norm")}
    return replace(
        attention, block=_draft_attention(attention.block, autoregressive=True), layouts=layouts
    ), feed_forward


def with_draft_model(model: Model, checkpoint: Checkpoint, draft: DraftCheckpoint) -> Model:
    """Its tensors then come from a `WithDraftTensors`."""
    if model.lanes:
        raise MonolaneError("a draft_model reads one residual stream, and a Laneformer has one for each lane")
    if any(stage.block.streams() > 1 for stage in model.stages):
        raise MonolaneError("a draft_model reads one residual stream, and this model has several")
    draft.check_against(checkpoint)
    hidden, scale = model.head.hidden, float(draft.embedding_scale)
    table = _DRAFTER + EMBEDDING if draft.has_embedding else model.stages[0].names["table"]
    embedding = Stage(Embedding(model.vocab, hidden, None if scale == 1 else scale), {"table": table})

    def format_of(name: str, shape: tuple[int, ...]) -> Format | None:
        return draft.format_of(_in_drafter(name), shape)

    own = [Stage(TapInput(hidden, len(draft.taps)), {"fc": f"{_DRAFTER}fc.weight"}), *_layers(draft), _head(draft)]
    if checkpoint.fp8_cache:
        own = list(with_fp8_cache(own, scaled=False))
    *layers, head = (with_formats(stage, format_of) for stage in own)
    drafter = Drafter(
        kind=draft.kind,
        stages=(embedding, *layers, head if draft.has_head else _with_models_table(head, model, checkpoint)),
        taps=tuple(_LAYER_BLOCKS * layer for layer in draft.taps),
        mask_token=draft.mask_token,
        most_drafts=draft.max_drafts,
        first_row=0 if draft.sample_from_anchor else 1,
        token_ids=None if draft.token_ids is None else tuple(draft.token_ids.tolist()),
    )
    return replace(model, drafter=drafter)


def _layers(draft: DraftCheckpoint) -> Iterator[Stage]:
    config, normed = draft.config, not draft.conv_taps
    usual, bias = attention_of(config, rope_of(config, settings.head_dim(config))), config.attention_bias
    mlp = replace(mlp_of(config), normed=normed)
    for layer, (window, causal) in enumerate(zip(settings.layer_windows(config), draft.causal, strict=True)):
        prefix = f"{_DRAFTER}layers.{layer}."
        attention = _draft_attention(
            usual, qkv_bias=bias, out_bias=bias, qk_norm=True, window=window, causal=causal, normed=normed
        )
        names = usual_names(Attention, prefix) | {"context_norm": prefix + _CONTEXT_NORM}
        stages = {"attention": Stage(attention, names), "mlp": Stage(mlp, usual_names(Mlp, prefix))}
        for name, stage in stages.items():
            yield from (stage,) if normed else _convolved(stage, f"{prefix}{name}_conv.", draft)


def _convolved(stage: Stage, module: str, draft: DraftCheckpoint) -> tuple[Stage, Stage, Stage]:
    hidden, taps, group = draft.config.hidden_size, draft.conv_taps, draft.conv_group
    if taps > _MAX_CONV_TAPS or group % 2:
        raise MonolaneError(
            f"a drafter needs a conv_kernel_size of at most {_MAX_CONV_TAPS} and an even conv_group_size, "
            f"and those of {draft.name} are {taps} and {group}"
        )
    base = {"base": (Stored(f"{module}base_kernel", (2, taps, hidden), (range(2 * taps * hidden),)),)}
    names = {"norm": stage.names["norm"], "kernel": f"{module}kernel_projection.weight"}
    before = Stage(ConvIn(hidden, taps, group, settings.norm_eps(draft.config)), names, layouts=base)
    return before, stage, Stage(ConvOut(hidden, taps, group), {}, layouts=base)


def _head(draft: DraftCheckpoint) -> Stage:
    config, rank = draft.config, draft.selector_rank or draft.markov_rank
    if rank % settings.TILE:
        raise MonolaneError(f"a drafter's rank must be a multiple of {settings.TILE}, and {draft.name}'s is {rank}")
    sizes: dict[str, Any] = {"rows": draft.draft_vocab, "all_rows": draft.draft_vocab, "hidden": config.hidden_size}
    sizes |= {"eps": settings.norm_eps(config), "scale": draft.logit_scale, "cap": draft.logit_cap}
    names = {"norm": "norm.weight", "table": HEAD}
    if draft.selector_rank:
        block: DraftHead = SelectorHead(**sizes, vocab=config.vocab_size, rank=rank, top_k=draft.selector_top_k)
        names |= {f"{role}s": f"candidate_selector.{role}_codebook" for role in ("predecessor", "successor")}
        names["selector"] = "candidate_selector.hidden_projection.weight"
    elif draft.markov_rank:
        block = MarkovHead(**sizes, vocab=config.vocab_size, rank=rank)
        names |= {"predecessors": "markov_head.markov_w1.weight", "markov": "markov_head.markov_w2.weight"}
    else:
        block = DraftHead(**sizes)
    return Stage(block, {part: _DRAFTER + name for part, name in names.items()})


def _draft_attention(block: object, **changes: Any) -> DraftAttention:
    return DraftAttention(**{each.name: getattr(block, each.name) for each in fields(Attention)} | changes)


def _with_models_table(head: Stage, model: Model, checkpoint: Checkpoint, skipped: range = range(0)) -> Stage:
    """Reading the table is most of a draft's work, and fewer bits change only the drafts. So the drafter gets a copy
    in INT4, unless the table was published quantised."""
    theirs = model.stages[-1]
    published = None if checkpoint.quantization else theirs.formats.get("table")
    formats = {**head.formats, "table": published or Format.dividing("int4", model.head.hidden)}
    (table,) = theirs.stored("table")
    table = replace(table, format=published, places=(range(model.vocab - len(skipped)),), skipped=skipped)
    return replace(head, formats=formats, layouts={**head.layouts, "table": (table,)})


def _in_drafter(name: str) -> str:
    return "hidden_norm.weight" if name.endswith(_CONTEXT_NORM) else name.removeprefix(_DRAFTER)


@dataclass(frozen=True)
class WithDraftTensors:
    """A `TensorSource` for a model and its separate drafter."""

    model: TensorSource
    drafter: TensorSource

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        source, name = self._find(name)
        source.check(name, shape)

    def slabs(
        self, name: str, shape: tuple[int, ...], device: torch.device, band: Band | None = None
    ) -> Iterator[Slab]:
        source, name = self._find(name)
        return source.slabs(name, shape, device, band)

    def _find(self, name: str) -> tuple[TensorSource, str]:
        return (self.drafter, _in_drafter(name)) if name.startswith(_DRAFTER) else (self.model, name)
