"""The oracles of drafters with one stream: transformers' `MtpModel`, and the `dflash` package with DSpark added."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import MtpCache
from transformers.modeling_layers import MtpModel

from monolane.check.fp8_cache import RoundingCache, RoundingMtpCache, rounding_of, unscaled
from monolane.check.reference import empty_model, fill, hook_routers, oracle_mode, stored_name
from monolane.check.routing import RouterHook
from monolane.checkpoint.drafter import EMBEDDING, HEAD, DraftCheckpoint
from monolane.checkpoint.folder import Checkpoint
from monolane.errors import MonolaneError
from monolane.models.drafters import require_mtp
from monolane.weights.codes import weights_of
from monolane.weights.formats import Format
from monolane.weights.quantize import in_format

DFLASH_INSTALL = "pip install --no-deps dflash==0.1.0"  # its dependencies are pinned, and only its benchmark uses them

# Transformers' names for the modules of an MTP layer, and the fields of `MtpModules`.
_MTP_NAMES = {
    "enorm": "embedding_norm",
    "hnorm": "hidden_norm",
    "eh_proj": "fc",
    "mtp_block": "layer",
    "post_norm": "norm",
}


@dataclass(frozen=True)
class Round:
    """The drafts that were made after one token of a text."""

    anchor: int  # that token's position
    drafts: Sequence[int]  # each is an input to those after it


@dataclass(frozen=True)
class Drafted:
    """FP32, with a row for each draft of each round in turn and a column for each row of the drafter's head."""

    logits: Tensor
    scores: Tensor  # by which a draft is picked: the logits, or in DFlash 2 the selector's scores


def mtp_drafts(
    checkpoint: Checkpoint,
    tokens: Sequence[int],
    states: Tensor,
    rounds: Sequence[Round],
    head_format: Format | None = None,
    on_routing: RouterHook | None = None,
) -> Drafted:
    """`states` is the model's last norm's output for `tokens`, in the type to compute in. The anchors must ascend.

    The head is held in `head_format`. The hook is called once for each draft, whose row is the last that it gets.
    """
    device, model = states.device, _mtp_model(checkpoint, head_format, states.dtype, states.device)
    if on_routing:
        hook_routers(model, checkpoint, on_routing)

    def step(following: Sequence[int], hidden: Tensor, cache: MtpCache) -> Tensor:
        """Appends a row for each token, and gives the last one's output. A row has the position of its token."""
        first = cache.get_seq_length() + 1
        positions = torch.arange(first, first + len(following), device=device)[None]
        embedded = model.embed_tokens(torch.tensor([list(following)], device=device))
        has_axes = hasattr(model.rotary_emb, "mrope_section")  # Qwen3.5's three, which agree in text
        # The engine turns a row as the position before its token. Only distances count, unless keys are rounded to FP8.
        turned = positions - 1 if checkpoint.fp8_cache else positions
        rope = model.rotary_emb(embedded, turned.expand(3, 1, -1) if has_axes else turned)
        mask = model.create_masks_for_mtp_layer(0, embedded, cache, positions)["attention_mask"]
        output: Tensor = model.layers[0](embedded, hidden, rope, mask, positions, cache)
        return output[:, -1:]

    outputs, cache = [], MtpCache(config=model.config)
    if checkpoint.fp8_cache:
        cache = RoundingMtpCache(model.config, rounding_of(checkpoint, "mtp."))
    with oracle_mode():
        for each in rounds:
            known = cache.get_seq_length()
            outputs.append(step(tokens[known + 1 : each.anchor + 1], states[None, known : each.anchor], cache))
            guessed = copy.deepcopy(cache)  # rows that are made from drafts never reach the next round
            for draft in each.drafts[:-1]:
                outputs.append(step([draft], outputs[-1], guessed))
        logits = model.shared_head(torch.cat(outputs, dim=1))[0].float()
    return Drafted(logits, logits)


def block_drafts(
    target: Checkpoint,
    draft: DraftCheckpoint,
    tokens: Sequence[int],
    states: Tensor,
    rounds: Sequence[Round],
    head_format: Format | None = None,
) -> Drafted:
    """`states` is the target's taps for `tokens`, in the type to compute in. A block ends with its last draft."""
    device, dtype = states.device, states.dtype
    model, rank = _dflash_model(draft, dtype, device), draft.markov_rank
    vocab, hidden = draft.config.vocab_size, draft.config.hidden_size

    def table(own: bool, name: str, rows: int, format: Format | None) -> Tensor:
        holder, name = (draft, name) if own else (target, stored_name(target, target.tables[name == HEAD]))
        return read_tensor(holder, name, (rows, hidden), format, dtype, device)

    embedding = table(draft.has_embedding, EMBEDDING, vocab, None)
    head = table(draft.has_head, HEAD, draft.draft_vocab, head_format)
    ids = slice(None) if draft.token_ids is None else draft.token_ids.to(device)
    if rank:
        w1, w2 = (_stored(draft, f"markov_head.markov_{name}.weight", dtype, device) for name in ("w1", "w2"))
    all_logits, all_scores = [], []
    with oracle_mode():
        for each in rounds:
            anchor, first = tokens[each.anchor], 0 if draft.sample_from_anchor else 1
            block_rows = first + len(each.drafts)
            outputs = model(
                position_ids=torch.arange(each.anchor + block_rows, device=device)[None],
                noise_embedding=embedding[[anchor] + [draft.mask_token] * (block_rows - 1)][None]
                * draft.embedding_scale,
                target_hidden=states[None, : each.anchor],
                past_key_values=RoundingCache(model.config, unscaled) if target.fp8_cache else None,
            )[0, first:]
            previous = torch.tensor([anchor, *each.drafts[:-1]], device=device)
            logits = scores = model.compute_logits(outputs, lambda rows: rows @ head.T)
            if rank:
                logits = scores = logits + w1[previous] @ w2.T
            if draft.kind == "dflash2":
                selector = model.candidate_selector
                context = selector.predecessor_codebook(previous) * selector.hidden_projection(outputs)
                scores = logits + (context @ selector.successor_codebook.weight.T)[:, ids]
            all_logits.append(logits.float())
            all_scores.append(scores.float())
    return Drafted(torch.cat(all_logits), torch.cat(all_scores))


def require_dflash() -> Any:
    """The package's module of models."""
    try:
        from dflash import model
    except ImportError as error:
        raise MonolaneError(f"a drafter is checked against the dflash package: run `{DFLASH_INSTALL}`") from error
    return model


def _mtp_model(checkpoint: Checkpoint, head_format: Format | None, dtype: torch.dtype, device: torch.device) -> Any:
    """`MtpModel` takes the classes of its layer and its norms from the model's last layer, so that must attend."""
    config = copy.deepcopy(checkpoint.config)
    config.layer_types = config.mtp_layer_types = ["full_attention"]
    if hasattr(config, "mlp_layer_types"):
        config.mlp_layer_types = config.mtp_mlp_layer_types = ["sparse"]
    config.num_hidden_layers = config.num_mtp_layers = 1
    implementations = {"attn_implementation": "sdpa", "experts_implementation": "eager"}
    parent = empty_model(replace(checkpoint, config=config), dtype, device, **implementations)
    with torch.device("meta"):
        model: Any = MtpModel(parent, 1)
    model.layers.to(dtype)
    modules = require_mtp(checkpoint)
    for name, module in model.layers[0].named_modules():
        outer, dot, rest = name.partition(".")
        stored = getattr(modules, _MTP_NAMES[outer]) if outer in _MTP_NAMES else outer
        fill(module, stored + dot + rest, checkpoint, device)
    fill(model.embed_tokens, "model.embed_tokens", checkpoint, device)
    name, shape = stored_name(checkpoint, checkpoint.tables[1]), tuple(model.shared_head.weight.shape)
    model.shared_head.weight = nn.Parameter(read_tensor(checkpoint, name, shape, head_format, dtype, device))
    return model.eval()


def _dflash_model(draft: DraftCheckpoint, dtype: torch.dtype, device: torch.device) -> Any:
    """The package reads z-lab's layout, so the other layouts' settings are given to it in that one."""
    package, config = require_dflash(), copy.deepcopy(draft.config)
    config.num_target_layers = max(draft.taps) + 1
    config.dflash_config = {
        "target_layer_ids": [tap - 1 for tap in draft.taps],
        "output_multiplier": draft.logit_scale,
        "final_logit_softcapping": draft.logit_cap,
        "conv_kernel_size": draft.conv_taps,
        "conv_group_size": draft.conv_group,
        "selector_rank": draft.selector_rank,
        "selector_top_k": draft.selector_top_k,
    }
    with torch.device("meta"):
        model = (package.DFlash2DraftModel if draft.kind == "dflash2" else package.DFlashDraftModel)(config)
    names = {name: name.replace("_codebook.weight", "_codebook") for name in model.state_dict()}
    model.load_state_dict({key: _stored(draft, name, dtype, device) for key, name in names.items()}, assign=True)
    model.rotary_emb = type(model.rotary_emb)(config).to(device)
    for layer, causal in zip(model.layers, draft.causal, strict=True):
        layer.self_attn.is_causal = causal
    return model.eval()


def _stored(draft: DraftCheckpoint, name: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    shape = draft.shapes()[name]
    return read_tensor(draft, name, shape, draft.format_of(name, shape), dtype, device)


def read_tensor(
    holder: Checkpoint | DraftCheckpoint,
    name: str,
    shape: tuple[int, ...],
    format: Format | None,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    """The values that the engine multiplies by, if it holds the tensor in this format."""
    slabs = in_format(holder.tensors.slabs(name, shape, device), format)
    return torch.cat([weights_of(slab).to(dtype) for slab in slabs])
