"""DeepSeek-V4's draft layers: the preview's MTP head, or the later release's DSpark. They have only the window."""

import re
from collections.abc import Collection
from dataclasses import replace

from transformers import PreTrainedConfig

from monolane.blocks.draft_attention import DraftCompressedAttention
from monolane.blocks.draft_heads import MarkovHead
from monolane.blocks.draft_inputs import TapInput
from monolane.checkpoint.folder import Checkpoint
from monolane.errors import MonolaneError
from monolane.models import settings
from monolane.models.deepseek_v4 import WINDOW_ONLY, attention_of, connection_stage, layer_stages
from monolane.models.draft_stages import MtpModules, as_subclass, gains, streams_mtp
from monolane.models.model import Drafter, Model, Stage, Stored

_LAYER_STAGES = 4  # two blocks, each after its connection
_DSPARK_LAYERS = 3  # of the published release, whose config does not count them
_MTP = MtpModules(
    embedding_norm="mtp.0.enorm",
    hidden_norm="mtp.0.hnorm",
    fc="mtp.0.h_proj",
    embedding_fc="mtp.0.e_proj",
    layers=("mtp.0",),
    norm="mtp.0.norm",
)


def mtp_modules(config: PreTrainedConfig, names: Collection[str]) -> MtpModules:
    if not getattr(config, "dspark_block_size", None):
        return _MTP
    stored = {found[0] for name in names if (found := re.match(r"mtp\.\d+", name))}
    layers = tuple(f"mtp.{layer}" for layer in range(len(stored) or _DSPARK_LAYERS))
    return MtpModules(hidden_norm="mtp.0.main_norm", fc="mtp.0.main_proj", layers=layers, norm=f"{layers[-1]}.norm")


def mtp(model: Model, checkpoint: Checkpoint, modules: MtpModules) -> Drafter:
    return (_mtp_head if modules.embedding_fc else _dspark)(model, checkpoint, modules)


def _mtp_head(model: Model, checkpoint: Checkpoint, modules: MtpModules) -> Drafter:
    norm = gains(f"{modules.layer}.attn_norm", model.head.hidden)
    layer = _layer(checkpoint, modules.layer, norm, autoregressive=True)
    mixer = connection_stage(checkpoint.config, f"{modules.layer}.hc_head", writes=False)
    return streams_mtp(model, modules, (*layer, mixer), one_norm=False)


def _dspark(model: Model, checkpoint: Checkpoint, modules: MtpModules) -> Drafter:
    """It taps the streams' mean after some layers, which is where the next connection finds them."""
    config, hidden, vocab, last = checkpoint.config, model.head.hidden, model.vocab, modules.layers[-1]
    tapped, rank = _tapped_layers(config), settings.count(config, "dspark_markov_rank", settings.TILE)
    mask_token = getattr(config, "dspark_noise_token_id", None)
    if type(mask_token) is not int or not 0 <= mask_token < vocab:
        raise MonolaneError(f"dspark_noise_token_id in the config must be one of {vocab} tokens, not {mask_token!r}")
    stages = [model.stages[0], Stage(TapInput(hidden, len(tapped)), {"fc": f"{modules.fc}.weight"})]
    for number, layer in enumerate(modules.layers):
        stages += _layer(checkpoint, layer, gains(modules.hidden_norm, hidden, copy=number), autoregressive=False)
    head = MarkovHead(rows=vocab, all_rows=vocab, hidden=hidden, eps=model.head.eps, vocab=vocab, rank=rank)
    markov = f"{last}.markov_head.markov"
    names = {"norm": f"{modules.norm}.weight", "predecessors": f"{markov}_w1.weight", "markov": f"{markov}_w2.weight"}
    return Drafter(
        kind="dspark",
        stages=(*stages, connection_stage(config, f"{last}.hc_head", writes=False), Stage(head, names)),
        taps=tuple(1 + _LAYER_STAGES * (layer + 1) for layer in tapped),
        tapped="mean",
        mask_token=mask_token,
        most_drafts=settings.count(config, "dspark_block_size"),
    )


def _tapped_layers(config: PreTrainedConfig) -> list[int]:
    """In the model's order, whatever the config's."""
    layers, count = getattr(config, "dspark_target_layer_ids", None), config.num_hidden_layers
    if not isinstance(layers, list) or not layers or any(type(at) is not int or not 0 <= at < count for at in layers):
        raise MonolaneError(f"dspark_target_layer_ids in the config must list some of {count} layers, not {layers!r}")
    return sorted(set(layers))


def _layer(checkpoint: Checkpoint, name: str, context_norm: tuple[Stored, ...], *, autoregressive: bool) -> list[Stage]:
    usual = attention_of(checkpoint.config, WINDOW_ONLY)
    block = as_subclass(DraftCompressedAttention, usual, autoregressive=autoregressive)
    before, attention, *rest = layer_stages(checkpoint, f"{name}.", block, hashed=False)
    return [before, replace(attention, layouts={"context_norm": context_norm}), *rest]
