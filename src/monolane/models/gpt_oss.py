"""gpt-oss: attention with sinks, and experts with biases and a clamped gate."""

from monolane.blocks import Experts
from monolane.blocks.router import Router
from monolane.checkpoint.folder import Checkpoint
from monolane.errors import MonolaneError
from monolane.fused.products import Gate
from monolane.models import settings
from monolane.models.decoder import decoder
from monolane.models.model import Model
from monolane.weights.formats import MXFP4_BLOCK

_SLOPE = 1.702  # with which x * sigmoid(slope * x) is nearest to GELU


def describe(checkpoint: Checkpoint) -> Model:
    config = checkpoint.config
    if (slope := getattr(config, "swiglu_alpha", _SLOPE)) != _SLOPE:
        raise MonolaneError(f"swiglu_alpha={slope!r} is not supported: only {_SLOPE} is")
    clamp = settings.positive(getattr(config, "swiglu_limit", 7.0), "swiglu_limit")
    router, gate = Router(*settings.experts(config)), Gate(clamp, _SLOPE, offset=1.0)
    multiple = MXFP4_BLOCK if checkpoint.schemes and checkpoint.schemes.method == "mxfp4" else settings.TILE
    hidden = settings.count(config, "hidden_size", multiple)
    width = settings.count(config, "intermediate_size", multiple)

    def experts(_: int) -> Experts:
        return Experts(hidden, width, router, settings.norm_eps(config), bias=True, gate=gate)

    bias = config.attention_bias
    return decoder(checkpoint, experts, qkv_bias=bias, out_bias=bias, sinks=True)
