"""Llama and Mistral, and the many models that borrow their configs, such as SmolLM2."""

from monolane.checkpoint.folder import Checkpoint
from monolane.errors import MonolaneError
from monolane.models.decoder import decoder, dense
from monolane.models.model import Model
from monolane.models.settings import layer_windows


def llama(checkpoint: Checkpoint) -> Model:
    config = checkpoint.config
    if any(layer_windows(config)):
        # Transformers' Llama applies one in its cache but not in its mask, so there is no reference to follow.
        raise MonolaneError("sliding_window is not supported in a llama config")
    bias = config.attention_bias
    return decoder(checkpoint, dense(config, bias=config.mlp_bias), qkv_bias=bias, out_bias=bias)


def mistral(checkpoint: Checkpoint) -> Model:
    """No biases, and in some versions a sliding window."""
    return decoder(checkpoint, dense(checkpoint.config))
