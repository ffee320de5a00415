"""gpt-oss: attention with sinks, and experts with biases and a clamped gate."""

from monolane.blocks import Experts
from monolane.blocks.experts import CLAMPED_SLOPE
from monolane.checkpoint.folder import Checkpoint
from monolane.errors import MonolaneError
from monolane.models import settings
from monolane.models.decoder import decoder
from monolane.models.model import Model
from monolane.weights.formats import MXFP4_BLOCK


def describe(checkpoint: Checkpoint) -> Model:
    config = checkpoint.config
    if (slope := getattr(config, "swiglu_alpha", CLAMPED_SLOPE)) != CLAMPED_SLOPE:
        raise MonolaneError(f"swiglu_alpha={slope!r} is not supported: only {CLAMPED_SLOPE} is")
    clamp = settings.positive(getattr(config, "swiglu_limit", 7.0), "swiglu_limit")
    count, chosen = settings.experts(config)
    multiple = MXFP4_BLOCK if checkpoint.schemes and checkpoint.schemes.method == "mxfp4" else settings.TILE
    hidden = settings.count(config, "hidden_size", multiple)
    width = settings.count(config, "intermediate_size", multiple)

    def experts(_: int) -> Experts:
        return Experts(hidden, width, count, chosen, settings.norm_eps(config), bias=True, clamp=clamp)

    bias = config.attention_bias
    return decoder(checkpoint, experts, qkv_bias=bias, out_bias=bias, sinks=True)
