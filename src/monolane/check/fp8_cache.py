"""An FP8 KV cache for the oracles: they round keys and values as the engine does, by PyTorch's own conversion."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, MtpCache

from monolane.checkpoint.folder import Checkpoint
from monolane.weights.codes import weights_of

_FP8 = torch.float8_e4m3fn

Rounding = Callable[[Tensor, str, int], Tensor]
"""Takes keys or values as [batch, head, position, dimension], "k" or "v", and the number of their layer."""


def unscaled(states: Tensor, part: str = "", layer: int = 0) -> Tensor:
    """A `Rounding`."""
    largest = torch.finfo(_FP8).max
    return states.clamp(-largest, largest).to(_FP8).to(states.dtype)


def rounding_of(checkpoint: Checkpoint, prefix: str) -> Rounding:
    """With the checkpoint's scales, if it has any. `prefix` goes before `layers.` in their names."""

    def scaled(states: Tensor, part: str, layer: int) -> Tensor:
        name = f"{prefix}layers.{layer}.self_attn.{part}_scale"
        (slab,) = checkpoint.tensors.slabs(name, (states.shape[1],), states.device)
        scales = weights_of(slab).float()[:, None, None]
        return (unscaled(states / scales) * scales).to(states.dtype)

    return scaled if checkpoint.has_cache_scales else unscaled


class RoundingCache(DynamicCache):
    """For one call on a whole text. It keeps no keys or values, so a model of any depth fits."""

    def __init__(self, config: Any, rounding: Rounding) -> None:
        super().__init__(config=config)
        self._rounding = rounding

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        return self._rounding(key_states, "k", layer_idx), self._rounding(value_states, "v", layer_idx)


class RoundingMtpCache(MtpCache):
    def __init__(self, config: Any, rounding: Rounding) -> None:
        super().__init__(config=config)
        self._rounding = rounding

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *more: Any, **named: Any
    ) -> tuple[Tensor, Tensor]:
        rounded = self._rounding(key_states, "k", layer_idx), self._rounding(value_states, "v", layer_idx)
        return super().update(*rounded, layer_idx, *more, **named)
