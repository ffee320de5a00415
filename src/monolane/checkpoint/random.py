"""Random weights under transformers' tensor names, scaled so that a fault in the engine shows in the logits."""

import hashlib
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from monolane.checkpoint.names import EXPERT_TABLE
from monolane.checkpoint.source import RANDOM_CODES, STACK, Band
from monolane.weights.codes import SLAB_BYTES, Codes, Slab, mxfp4_codes, symmetric_int4_codes
from monolane.weights.formats import MXFP4, MXFP4_BLOCK, SYMMETRIC_INT4, Format

# Attention scores get this squared as their deviation. With flat attention, even zeroed keys hardly move the logits.
_QUERY_KEY_GAIN = 1.8
_QUERIES_AND_KEYS = (
    *("q_proj", "k_proj", "q_norm", "k_norm", "wq", "wk"),
    *("q_b_proj", "kv_a_proj_with_mqa", "kv_a_layernorm"),
)
_LOGIT_DEVIATION = 2.0
_GAIN_DEVIATION = 0.2
_BIAS_DEVIATION = 0.3
_EXPERT_GAINS = {"gate_proj": 3.0, "up_proj": 3.0, "down_proj": 1 / 6}  # so that some values reach gpt-oss's clamp
_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}  # DeepSeek-V4's names for an expert's
_ROUTER_BIAS_DEVIATION = 0.1  # beside logits that deviate by 1, so that no expert is favoured much
_SELECTION_BIASES = (".gate.e_score_correction_bias", ".ffn.gate.bias")
_SELECTION_BIAS = (20.0, 0.05)  # large and close together, as trained ones are
_SINKS = (5.0, 2.0)  # near the highest scores, so that a sink takes a good share
_DECAYS = {"A_log": (-1.5, 1.0), "dt_bias": (-2.0, 0.5)}  # a head remembers for some 5 to 100 tokens
_NORM = re.compile(r"norm(_[a-z]+)?\.weight$")
_STREAM_GATES = ("input_mix_weight_down", "input_mix_weight_up", "block_inject_weight")
_STREAM_GATE_GAIN = 3.0  # or all of a connection's gates would be half open
# A drafter's. The convolutions keep a row's size, and the selector and the Markov head move a logit by about one.
_DRAFTER_DISTRIBUTIONS = {
    "base_kernel": (0.6, 0.3),
    "predecessor_codebook": (0.0, 1.0),
    "hidden_projection.weight": (0.0, 1 / _LOGIT_DEVIATION),  # its input is the last norm's, which has that length
    "markov_w1.weight": (0.0, 1.0),
}
# DeepSeek-V4's. Its queries have no gains, so those of its entries alone make attention peaked.
_V4_DISTRIBUTIONS: dict[str | tuple[str, ...], tuple[float, float]] = {
    (".attn.kv_norm.weight", ".attn.compressor.norm.weight"): (2.5, 0.5),
    ".attn_sink": _SINKS,
    (".ape", "hc_attn_base", "hc_ffn_base", "hc_head_base"): (0.0, 1.0),
    ("hc_attn_scale", "hc_ffn_scale", "hc_head_scale"): (0.5, 0.1),
}
_DYNAMIC_KERNEL_GAIN = 0.3
_MXFP4_RMS = 3.87  # of codes drawn evenly, times scales of 1/2, 1 and 2
_INT4_RMS = 4.5  # of codes drawn evenly from -7 to 7, times scales drawn evenly from 1/2 to 3/2


@dataclass(frozen=True)
class RandomTensors:
    """A `TensorSource`. A tensor's values depend on the seed, its name and shape, and the kind of device."""

    dtype: torch.dtype
    seed: int = 0
    # Where it gives the experts' matrices a format that can be drawn as codes, they are, which is far quicker.
    format_of: Callable[[str, tuple[int, ...]], Format | None] | None = None
    less_one: bool = False  # norms but DeltaNet's own are stored as their gains less one
    experts: int = 0  # of a layer, for a table of their numbers

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        """Any tensor can be made."""

    def slabs(
        self, name: str, shape: tuple[int, ...], device: torch.device, band: Band | None = None
    ) -> Iterator[Slab]:
        """Rows outside the band are drawn too, so that a row's values do not depend on it."""
        first = 0
        for slab in self._draw(name, shape, device):
            whole = band is None or band.stop - band.start == band.height
            part = slab if band is None or whole else slab[band.holds(first, first + len(slab), device)]
            first += len(slab)
            if len(part):
                yield part

    def _draw(self, name: str, shape: tuple[int, ...], device: torch.device) -> Iterator[Slab]:
        digest = hashlib.blake2b(f"{self.seed} {name}".encode(), digest_size=7).digest()
        generator = torch.Generator(device).manual_seed(int.from_bytes(digest, "little"))
        if name.endswith(EXPERT_TABLE):
            yield torch.rand((shape[0], self.experts), device=device, generator=generator).topk(shape[1]).indices
            return
        if name.endswith(RANDOM_CODES):
            step = SLAB_BYTES // shape[1]
            for first in range(0, shape[0], step):
                yield _bytes(0, 255, (min(step, shape[0] - first), shape[1]), generator)
            return
        if name.endswith(_SELECTION_BIASES):
            yield torch.empty(shape, dtype=torch.float32, device=device).normal_(*_SELECTION_BIAS, generator=generator)
            return
        mean, deviation = _distribution(name, shape)
        if self.less_one and _NORM.search(name) and ".linear_attn." not in name:
            mean -= 1
        format = self.format_of(name, shape) if self.format_of and STACK in name and len(shape) == 2 else None
        if format in _DRAWN_AS_CODES and not shape[1] % MXFP4_BLOCK:
            step = max(1, SLAB_BYTES // shape[1])
            for first in range(0, shape[0], step):
                yield _DRAWN_AS_CODES[format](min(step, shape[0] - first), shape[1], deviation, generator)
            return
        rows = max(1, SLAB_BYTES // (math.prod(shape[1:]) * torch.float32.itemsize))
        for first in range(0, shape[0], rows):
            slab = torch.empty((min(rows, shape[0] - first), *shape[1:]), dtype=torch.float32, device=device)
            yield slab.normal_(mean, deviation, generator=generator).to(self.dtype)


def _mxfp4(rows: int, columns: int, deviation: float, generator: torch.Generator) -> Codes:
    scale = 127 + round(math.log2(deviation / _MXFP4_RMS))
    codes = _bytes(0, 15, (rows, columns), generator)
    return mxfp4_codes(codes, _bytes(scale - 1, scale + 1, (rows, columns // MXFP4_BLOCK), generator))


def _symmetric_int4(rows: int, columns: int, deviation: float, generator: torch.Generator) -> Codes:
    codes = _bytes(1, 15, (rows, columns // SYMMETRIC_INT4.group, SYMMETRIC_INT4.group), generator)
    scales, mean = codes.new_empty(codes.shape[:2], dtype=torch.bfloat16), deviation / _INT4_RMS
    return symmetric_int4_codes(codes, scales.uniform_(mean / 2, mean * 3 / 2, generator=generator))


def _bytes(low: int, high: int, shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    return torch.randint(low, high + 1, shape, dtype=torch.uint8, device=generator.device, generator=generator)


_DRAWN_AS_CODES = {MXFP4: _mxfp4, SYMMETRIC_INT4: _symmetric_int4}


def _distribution(name: str, shape: tuple[int, ...]) -> tuple[float, float]:
    """The mean and the standard deviation of a tensor's values."""
    for ending, distribution in _V4_DISTRIBUTIONS.items():
        if name.endswith(ending):
            return distribution
    if name.endswith("_fn"):  # a hyper-connection's mixer
        return 0.0, 1 / math.sqrt(shape[-1])
    module = name.split(".")[-2]
    gain = _QUERY_KEY_GAIN if module in _QUERIES_AND_KEYS else 1.0
    if module in ("o_proj", "out_proj", "down_proj", "wo", "wo_b", "w2") and (layer := re.search(r"\.(\d+)\.", name)):
        gain = (1 + int(layer[1])) ** -0.5  # later layers add less, or a deep model would amplify its own rounding
    for ending, distribution in _DRAFTER_DISTRIBUTIONS.items():
        if name.endswith(ending):
            return distribution
    if module == "kernel_projection":
        gain = _DYNAMIC_KERNEL_GAIN
    if module in _STREAM_GATES:
        gain = _STREAM_GATE_GAIN
    if ".ngram_embedding." in name:
        return (1.0, _GAIN_DEVIATION) if name.endswith("_scale") else (0.0, 1.0)
    if name.endswith(".sinks"):
        return _SINKS
    if module == "linear_attn":
        return _DECAYS[name.rpartition(".")[2]]
    if name.endswith("router.bias"):
        return 0.0, _ROUTER_BIAS_DEVIATION
    if STACK in name and len(shape) == 2:
        gain *= _EXPERT_GAINS[_PROJECTIONS.get(module, module)]
    if name.endswith(".bias"):
        return 0.0, gain * _BIAS_DEVIATION
    if module in ("embed_tokens", "tok_embeddings", "lm_head", "embed", "head"):
        return 0.0, 1.0
    if module in ("norm", "hc_norm") and (".layers." not in f".{name}" or ".shared_head." in name):
        # The last norm scales the logits. Its gains have both signs, or a tied head would only repeat its input.
        return 0.0, _LOGIT_DEVIATION / math.sqrt(shape[-1])
    if len(shape) == 1 or module.endswith("norm"):
        return gain, gain * _GAIN_DEVIATION
    return 0.0, gain / math.sqrt(shape[-1])
