"""A model with a learned drafter: the checkpoint's own draft layers, which its family describes, or a separate one."""

from dataclasses import replace

from monolane.blocks.draft_heads import DraftHead
from monolane.checkpoint.folder import Checkpoint
from monolane.errors import MonolaneError
from monolane.models import deepseek, deepseek_v4_drafts, hybrid, qwen4, with_formats
from monolane.models.dflash import WithDraftTensors, with_draft_model
from monolane.models.draft_stages import MtpModules, with_models_table
from monolane.models.model import Drafter, Model

__all__ = ["WithDraftTensors", "find_mtp", "require_mtp", "with_draft_model", "with_mtp"]

# The module of each family that has draft layers of its own. Its `mtp_modules` says where a checkpoint would keep them,
# and its `mtp` gives a `Drafter` whose stages have no formats yet, and whose head has no table.
_FAMILIES = {
    **dict.fromkeys(("deepseek_v3", "glm4_moe_lite"), deepseek),
    "deepseek_v4": deepseek_v4_drafts,
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), hybrid),
    **dict.fromkeys(("qwen4_text", "qwen4_exp_text", "qwen4_moe_text"), qwen4),
}
_MTP_COUNTS = ("mtp_num_hidden_layers", "num_nextn_predict_layers")  # Qwen3.5's name, and the others'
# An MTP head reads its table once for each draft, so that has only so many rows: BPE's first tokens, which are the most
# frequent, and the last ids, which are the control tokens. The others are never drafted.
_MTP_ROWS = 1 << 17
_MTP_LAST_ROWS = 1 << 10


def find_mtp(checkpoint: Checkpoint) -> MtpModules | None:
    """The draft layers that lie beside the model, if any do. No weights are fetched to tell.

    Configs and files often disagree: a head may be left uncounted, or dropped from a fine-tuned model.
    """
    config = checkpoint.config
    counts = [count for key in _MTP_COUNTS if (count := getattr(config, key, None)) is not None]
    if config.model_type not in _FAMILIES or 0 in counts:
        return None
    names = checkpoint.listed_names
    modules: MtpModules = _FAMILIES[config.model_type].mtp_modules(config, names or ())
    present = bool(counts) if names is None else any(name.startswith(f"{modules.fc}.") for name in names)
    return modules if present else None


def require_mtp(checkpoint: Checkpoint) -> MtpModules:
    if (modules := find_mtp(checkpoint)) is None:
        raise MonolaneError(f"{checkpoint.name} has no MTP head: name a draft_model, or leave speculate unset")
    return modules


def with_mtp(model: Model, checkpoint: Checkpoint) -> Model:
    """With the checkpoint's own draft layers, of whichever kind they are."""
    modules = require_mtp(checkpoint)
    drafter: Drafter = _FAMILIES[checkpoint.config.model_type].mtp(model, checkpoint, modules)
    embedding, *layers, head = drafter.stages
    assert isinstance(head.block, DraftHead), "a drafter ends with its head"
    rows = min(model.vocab, _MTP_ROWS) if drafter.autoregressive else model.vocab
    skipped = range(rows - _MTP_LAST_ROWS, model.vocab - _MTP_LAST_ROWS) if rows < model.vocab else range(0)
    block = replace(head.block, rows=rows, all_rows=rows)
    head = replace(head, block=block, layouts={**head.layouts, "table": model.stages[-1].stored("table")})
    for stage in (*layers, head):
        for role in stage.parameters:
            for stored in stage.stored(role):
                checkpoint.tensors.check(stored.name, stored.shape)
    *layers, head = (with_formats(stage, checkpoint.format_of) for stage in (*layers, head))
    stages = (embedding, *layers, with_models_table(head, model, checkpoint, skipped))
    ids = (*range(skipped.start), *range(skipped.stop, model.vocab)) if skipped else None
    return replace(model, drafter=replace(drafter, stages=stages, token_ids=ids))
