"""What transformers' DeepSeek-V4 needs to serve as the oracle: the published names, and work in pieces."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask
from transformers.models.deepseek_v4.modeling_deepseek_v4 import eager_attention_forward

from monolane.check.adapter import Adapter
from monolane.check.routing import Ranking, RouterHook
from monolane.models.draft_stages import MtpModules

_IN_PIECES = "monolane_compressed_in_pieces"
_UNMASKED = "monolane_unmasked"
_PIECE_QUERIES = 128  # for so many, every head's scores are held several times
# From transformers' names to those of DeepSeek's files, in this order.
_RENAMINGS = {
    r"^embed_tokens\.": "embed.",
    r"hc_head\.hc_": "hc_head_",
    r"\.(attn|ffn)_hc\.": r".hc_\1_",
    r"\.input_layernorm\.": ".attn_norm.",
    r"\.post_attention_layernorm\.": ".ffn_norm.",
    r"\.compressor\.indexer\.(scorer\.)?(?=q_b_proj|weights_proj)": ".indexer.",
    r"\.compressor\.indexer\.": ".indexer.compressor.",
    r"\.compressor\.kv_norm\.": ".compressor.norm.",
    r"\.compressor\.gate_proj\.": ".compressor.wgate.",
    r"\.(q_a|q_b|o_a|o_b|kv)_proj\.": r".w\1.",
    r"\.q_a_norm\.": ".q_norm.",
    r"\.position_bias$": ".ape",
    r"\.sinks$": ".attn_sink",
    r"\.self_attn\.": ".attn.",
    r"\.mlp\.": ".ffn.",
    r"\.e_score_correction_bias$": ".bias",
    r"\.gate_proj\.": ".w1.",
    r"\.down_proj\.": ".w2.",
    r"\.up_proj\.": ".w3.",
}


class DeepseekV4Adapter(Adapter):
    def attention(self) -> str:
        return _registered(_IN_PIECES, _attend_in_pieces)

    def stored_name(self, name: str) -> str:
        """From transformers' name without `model.`."""
        for pattern, replacement in _RENAMINGS.items():
            name = re.sub(pattern, replacement, name)
        return name

    def hook_tap(self, decoder: Any, tap: int | None, keep: Callable[[Tensor], None]) -> None:
        """A tap is the mean of the streams that the layer before it leaves."""
        if tap is None:
            decoder.layers[-1].register_forward_hook(lambda _, given, output: keep(output))
        else:
            decoder.layers[tap - 1].register_forward_hook(lambda _, given, output: keep(output.mean(dim=2)))

    def hook_indexer(self, indexer: Any, hook: RouterHook) -> None:
        """Its scorer also takes a few queries at a time."""
        score, kept = indexer.scorer.forward, []

        def in_pieces(queries: Tensor, keys: Tensor, inputs: Tensor) -> Tensor:
            pieces = zip(queries.split(_PIECE_QUERIES, dim=1), inputs.split(_PIECE_QUERIES, dim=1), strict=True)
            kept.append(torch.cat([score(some, keys, their_inputs) for some, their_inputs in pieces], dim=1))
            return kept[-1]

        def choose(*_: object) -> Tensor:
            scores = kept.pop()[0]
            positions, entries = (torch.arange(size, device=scores.device) for size in scores.shape)
            unseen = entries >= (positions[:, None] + 1) // indexer.compress_rate
            return hook(Ranking(scores.masked_fill(unseen, -torch.inf)))[None]

        indexer.scorer.forward = in_pieces
        indexer.register_forward_hook(choose)

    def configure_draft_layer(self, config: Any, modules: MtpModules) -> tuple[str, dict[str, str]]:
        """It needs no mask: it is given only the rows that its drafts see."""
        config.layer_types, config.mlp_layer_types = ["sliding_attention"], ["moe"]
        ends = {end: f"{modules.layers[-1]}.{end}" for end in ("hc_head", "norm")}
        return _registered(_UNMASKED, _attend_unmasked), ends


def _registered(name: str, attend: Callable[..., Any]) -> str:
    AttentionInterface.register(name, attend)
    AttentionMaskInterface.register(name, eager_mask)
    return name


def _attend_unmasked(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, _: Tensor, **more: Any) -> Any:
    return eager_attention_forward(module, query, key, value, None, **more)


def _attend_in_pieces(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **more: Any
) -> tuple[Tensor, None]:
    """Transformers' attention on a few queries at a time, without the entries that its mask hides from all of them."""
    pieces = []
    for queries, mask in zip(
        query.split(_PIECE_QUERIES, dim=2), attention_mask.split(_PIECE_QUERIES, dim=2), strict=True
    ):
        seen = (mask[0, 0] == 0).any(dim=0).nonzero()[:, 0]
        pieces.append(
            eager_attention_forward(module, queries, key[:, :, seen], value[:, :, seen], mask[..., seen], **more)
        )
    return torch.cat([rows for rows, _ in pieces], dim=1), None
