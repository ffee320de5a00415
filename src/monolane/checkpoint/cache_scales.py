"""The scales that a checkpoint may have for an FP8 KV cache, under whichever name its tool gave them."""

import math
import re
from collections.abc import Iterator

import torch
from torch import Tensor

from monolane.checkpoint.files import TensorFiles
from monolane.checkpoint.source import Band, TensorSource
from monolane.errors import MonolaneError
from monolane.weights.codes import Slab

# Within an attention module, for the keys or the values: as compressed-tensors, ModelOpt and vLLM write them, and then
# two older names. The last is one scale for both.
_SPELLINGS = (
    "{0}_scale",
    "{0}_proj.{0}_scale",
    "attn.{0}_scale",
    "qkv_proj.{0}_scale",
    "{0}_proj.output_scale",
    "kv_scale",
)
_STORED = tuple(f".self_attn.{spelling.format(part)}" for spelling in _SPELLINGS for part in "kv")
_ASKED = re.compile(r"(.*\.self_attn)\.([kv])_scale")
_LEAST, _MOST = 2.0**-14, 2.0**15  # between these, FP16 holds every BF16 number


def stored_scales(files: TensorFiles) -> frozenset[str]:
    """Their names."""
    return frozenset(name for name in files.names if name.endswith(_STORED))


class CacheScales:
    """A `TensorSource` that adds `k_scale` and `v_scale` to each attention module, with a value for each KV head.

    One that the files lack is 1. Scales are rounded to BF16, which costs no accuracy: what is divided by one on its way
    into the cache is multiplied by the same on its way out.
    """

    def __init__(self, source: TensorSource, files: TensorFiles, stored: frozenset[str]) -> None:
        self._source = source
        self._files = files
        self._stored = stored

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        if asked := _ASKED.fullmatch(name):
            self._read(asked[1], asked[2], shape[0])
        else:
            self._source.check(name, shape)

    def slabs(
        self, name: str, shape: tuple[int, ...], device: torch.device, band: Band | None = None
    ) -> Iterator[Slab]:
        if asked := _ASKED.fullmatch(name):
            return iter([self._read(asked[1], asked[2], shape[0]).to(device)])
        return self._source.slabs(name, shape, device, band)

    def _read(self, module: str, part: str, heads: int) -> Tensor:
        spelled = (f"{module}.{spelling.format(part)}" for spelling in _SPELLINGS)
        name = next((name for name in spelled if name in self._stored), None)
        if name is None:
            return torch.ones(heads, dtype=torch.bfloat16, device="cpu")
        shape = self._files.shape_of(name)
        if math.prod(shape) not in (1, heads):
            raise MonolaneError(
                f"tensor {name} has shape {list(shape)}, but an FP8 KV cache takes one scale, or one for each of "
                f"{heads} KV heads"
            )
        self._files.check(name, shape)
        scales = self._files.read(name, (), torch.device("cpu")).float().flatten()
        if not (scales.isfinite() & (scales > 0)).all():
            raise MonolaneError(f"tensor {name} is damaged: a scale of the KV cache must be a positive number")
        return scales.clamp(_LEAST, _MOST).to(torch.bfloat16).expand(heads)
