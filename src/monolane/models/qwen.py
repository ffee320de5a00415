"""Qwen's families."""

from monolane.blocks import Experts, Mlp
from monolane.blocks.router import Router
from monolane.checkpoint.folder import Checkpoint
from monolane.models import settings
from monolane.models.decoder import decoder, dense, mlp_of
from monolane.models.hybrid import hybrid_decoder
from monolane.models.model import Model


def qwen2(checkpoint: Checkpoint) -> Model:
    """Qwen2 and Qwen2.5: queries, keys and values always have biases."""
    return decoder(checkpoint, dense(checkpoint.config), qkv_bias=True)


def qwen3(checkpoint: Checkpoint) -> Model:
    """Each head's query and key are normalised before they are rotated."""
    bias = checkpoint.config.attention_bias
    return decoder(checkpoint, dense(checkpoint.config), qkv_bias=bias, out_bias=bias, qk_norm=True)


def qwen3_moe(checkpoint: Checkpoint) -> Model:
    """Qwen3's attention, with experts in place of the MLP in all layers or some."""
    config = checkpoint.config
    router = Router(*settings.experts(config), normalised=config.norm_topk_prob)

    def feed_forward(layer: int) -> Experts | Mlp:
        if not settings.is_sparse(config, layer):
            return mlp_of(config)
        width, eps = settings.count(config, "moe_intermediate_size", settings.TILE), settings.norm_eps(config)
        return Experts(config.hidden_size, width, router, eps)

    bias = config.attention_bias
    return decoder(checkpoint, feed_forward, qkv_bias=bias, out_bias=bias, qk_norm=True, router="gate")


def qwen3_next(checkpoint: Checkpoint) -> Model:
    """Qwen3-Next and Qwen3-Coder-Next: the hybrid decoder, with experts in all layers or some."""
    return hybrid_decoder(checkpoint, lambda layer: settings.is_sparse(checkpoint.config, layer), by_key_head=True)


def qwen3_5(checkpoint: Checkpoint) -> Model:
    """The text part of Qwen3.5 and its successors: the hybrid decoder, without experts."""
    settings.refuse_experts(checkpoint.config)
    return hybrid_decoder(checkpoint, lambda _: False, by_key_head=False)


def qwen3_5_moe(checkpoint: Checkpoint) -> Model:
    """The same with experts in every layer."""
    return hybrid_decoder(checkpoint, lambda _: True, by_key_head=False)
