"""A model with a learned drafter: the checkpoint's own draft layers, which its family describes, or a separate one."""

from dataclasses import replace

from monolane.blocks.draft_heads import DraftHead
from monolane.checkpoint.folder import Checkpoint
from monolane.checkpoint.mtp import MtpModules
from monolane.errors import MonolaneError
from monolane.models import deepseek, deepseek_v4_drafts, hybrid, qwen4, with_formats
from monolane.models.dflash import WithDraftTensors, with_draft_model
from monolane.models.draft_stages import with_models_table
from monolane.models.model import Model

__all__ = ["WithDraftTensors", "require_mtp", "with_draft_model", "with_mtp"]

# Each gives a `Drafter` whose stages have no formats yet, and whose head has no table.
_DRAFT_PROGRAMS = {
    **dict.fromkeys(("deepseek_v3", "glm4_moe_lite"), deepseek.mtp),
    "deepseek_v4": deepseek_v4_drafts.describe,
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_next"), hybrid.mtp),
    **dict.fromkeys(("qwen4", "qwen4_exp", "qwen4_moe"), qwen4.mtp),
}
# An MTP head reads its table once for each draft, so that has only so many rows: BPE's first tokens, which are the most
# frequent, and the last ids, which are the control tokens. The others are never drafted.
_MTP_ROWS = 1 << 17
_MTP_LAST_ROWS = 1 << 10


def require_mtp(checkpoint: Checkpoint) -> MtpModules:
    if checkpoint.mtp is None:
        raise MonolaneError(f"{checkpoint.name} has no MTP head: name a draft_model, or leave speculate unset")
    return checkpoint.mtp


def with_mtp(model: Model, checkpoint: Checkpoint) -> Model:
    """With the checkpoint's own draft layers, of whichever kind they are."""
    modules = require_mtp(checkpoint)
    drafter = _DRAFT_PROGRAMS[checkpoint.config.model_type.removesuffix("_text")](model, checkpoint, modules)
    embedding, *layers, head = drafter.stages
    assert isinstance(head.block, DraftHead), "a drafter ends with its head"
    rows = min(model.vocab, _MTP_ROWS) if drafter.autoregressive else model.vocab
    skipped = range(rows - _MTP_LAST_ROWS, model.vocab - _MTP_LAST_ROWS) if rows < model.vocab else range(0)
    block = replace(head.block, rows=rows, all_rows=rows)
    head = replace(head, block=block, layouts={**head.layouts, "table": model.stages[-1].stored("table")})
    for stage in (*layers, head):
        for role in stage.block.parameters():
            for stored in stage.stored(role):
                checkpoint.tensors.check(stored.name, stored.shape)
    *layers, head = (with_formats(stage, checkpoint.format_of) for stage in (*layers, head))
    stages = (embedding, *layers, with_models_table(head, model, checkpoint, skipped))
    ids = (*range(skipped.start), *range(skipped.stop, model.vocab)) if skipped else None
    return replace(model, drafter=replace(drafter, stages=stages, token_ids=ids))
