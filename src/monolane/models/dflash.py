"""A model with a separate drafter: a DFlash, DFlash 2 or DSpark one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from monolane.blocks import Attention, Embedding, Mlp
from monolane.blocks.draft_attention import DraftAttention
from monolane.blocks.draft_conv import ConvIn, ConvOut
from monolane.blocks.draft_heads import DraftHead, MarkovHead, SelectorHead
from monolane.blocks.draft_inputs import TapInput
from monolane.checkpoint.drafter import EMBEDDING, HEAD, DraftCheckpoint
from monolane.checkpoint.folder import Checkpoint
from monolane.checkpoint.source import Band, TensorSource
from monolane.errors import MonolaneError
from monolane.models import settings, with_formats, with_fp8_cache
from monolane.models.decoder import attention_of, mlp_of, usual_names
from monolane.models.draft_stages import as_subclass, gains, with_models_table
from monolane.models.model import Drafter, Model, Stage, Stored
from monolane.models.rope import rope_of
from monolane.weights.codes import Slab
from monolane.weights.formats import Format

_DRAFTER = "drafter."  # goes before the names of its tensors
_MAX_CONV_TAPS = 8  # a draft has no more rows


def with_draft_model(model: Model, checkpoint: Checkpoint, draft: DraftCheckpoint) -> Model:
    """Its tensors then come from a `WithDraftTensors`."""
    if model.lanes:
        raise MonolaneError("a draft_model reads one residual stream, and a Laneformer has one for each lane")
    if not model.layer_inputs:
        raise MonolaneError(
            "a draft_model reads one residual stream, and this model has several: without one, its own draft layers run"
        )
    draft.check_against(checkpoint)
    if max(draft.taps) >= len(model.layer_inputs):
        raise MonolaneError(
            f"the drafter {draft.name} does not fit {checkpoint.name}: it taps the input of layer {max(draft.taps)}, "
            f"and the model's last is {checkpoint.config.num_hidden_layers - 1}"
        )
    hidden, scale = model.head.hidden, float(draft.embedding_scale)
    table = _DRAFTER + EMBEDDING if draft.has_embedding else model.stages[0].names["table"]
    embedding = Stage(Embedding(model.vocab, hidden, None if scale == 1 else scale), {"table": table})

    def format_of(name: str, shape: tuple[int, ...]) -> Format | None:
        return draft.format_of(name.removeprefix(_DRAFTER), shape)

    own = [Stage(TapInput(hidden, len(draft.taps)), {"fc": f"{_DRAFTER}fc.weight"}), *_layers(draft), _head(draft)]
    if checkpoint.fp8_cache:
        own = list(with_fp8_cache(own, scaled=False))
    *layers, head = (with_formats(stage, format_of) for stage in own)
    drafter = Drafter(
        kind=draft.kind,
        stages=(embedding, *layers, head if draft.has_head else with_models_table(head, model, checkpoint)),
        taps=tuple(model.layer_inputs[layer] for layer in draft.taps),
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
        attention = as_subclass(
            DraftAttention,
            usual,
            qkv_bias=bias,
            out_bias=bias,
            qk_norm=True,
            window=window,
            causal=causal,
            normed=normed,
        )
        context = {"context_norm": gains(f"{_DRAFTER}hidden_norm", config.hidden_size, copy=layer)}
        stages = {
            "attention": Stage(attention, usual_names(Attention, prefix), layouts=context),
            "mlp": Stage(mlp, usual_names(Mlp, prefix)),
        }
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
        return (self.drafter, name.removeprefix(_DRAFTER)) if name.startswith(_DRAFTER) else (self.model, name)
