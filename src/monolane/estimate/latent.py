"""A sketch of DeepSeek-V4, which the engine does not run yet.

Its phases are those that the kernel's way of working would give it. Draft layers are left out.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from transformers import PreTrainedConfig

from monolane.checkpoint.methods import CONFIG_KEYS, read_schemes
from monolane.checkpoint.schemes import Schemes
from monolane.errors import MonolaneError
from monolane.estimate.sketch import Cache, Sketch, Step, Weight
from monolane.estimate.storage import MXFP4_STORAGE, PLAIN, Storage, storage_of
from monolane.models import settings
from monolane.weights.formats import Kind

_FP32, _INT64 = Storage("plain", 32), Storage("plain", 64)
_INDEXED_STRIDE = 4  # layers that compress so little read only the entries that an indexer picks
_CAVEAT = "not supported yet: sized from its config, and its phases are a guess"


class _Config:
    """Checked numbers of a config, which transformers may be too old to parse, and the weights that follow."""

    def __init__(self, values: Mapping[str, Any], schemes: Schemes | None) -> None:
        self.values = values
        self._schemes = schemes
        self.hidden = self["hidden_size"]
        self.layers = self.count("num_hidden_layers", most=settings.MAX_LAYERS)

    def __getitem__(self, key: str) -> int:
        return self.count(key)

    def count(self, key: str, most: float = 2**31) -> int:
        return settings.count(cast(PreTrainedConfig, SimpleNamespace(**self.values)), key, most=most)

    def count_or_zero(self, key: str) -> int:
        return self[key] if self.values.get(key) else 0

    def matrix(self, layer: int, module: str, rows: int, columns: int, *, replicated: bool = False) -> Weight:
        storage = self._schemes and storage_of(self._schemes, f"model.layers.{layer}.{module}", columns)
        return Weight(rows * columns, storage or PLAIN, replicated=replicated, columns=columns)

    def mlp(self, layer: int, module: str, width: int, count: int = 1) -> tuple[Weight, Weight]:
        """Gate and up, and down."""
        gate_up = self.matrix(layer, f"{module}.gate_proj", 2 * width * count, self.hidden)
        return gate_up, self.matrix(layer, f"{module}.down_proj", self.hidden * count, width)

    def experts(self, layer: int, routing: Weight, storage: Storage | None = None) -> list[Step]:
        """`routing` is what the router reads beside its matrix. `storage` overrides the routed experts'."""
        count, width = self["n_routed_experts"], self["moe_intermediate_size"]
        read = self.count("num_experts_per_tok", most=count), count
        gate_up, down = (
            [replace(routed, storage=storage or routed.storage, read=read), shared]
            for routed, shared in zip(
                self.mlp(layer, "mlp.experts.0", width, count),
                self.mlp(layer, "mlp.shared_experts", width, self.count_or_zero("n_shared_experts")),
                strict=True,
            )
        )
        down[0] = replace(down[0], columns=(read[0] + self.count_or_zero("n_shared_experts")) * width)  # side by side
        router = _whole((1 + count) * self.hidden)  # with the norm ahead of it
        return [Step([router, routing]), Step(gate_up, routed=True), Step(down, summed=True)]


def _whole(values: int, storage: Storage = PLAIN) -> Weight:
    return Weight(values, storage, replicated=True)


def _deepseek_v4(config: _Config) -> list[Step]:
    streams, vocab = config["hc_mult"], config["vocab_size"]
    mixed = (2 + streams) * streams  # weights to read the residual's streams with, to write to them, and to mix them
    connection = Step([_whole(mixed * (streams * config.hidden + 1) + 3, _FP32)])
    fp4 = any(part.get("expert_dtype") == "fp4" for part in (config.values, config.values.get(CONFIG_KEYS[0]) or {}))
    table = Weight(vocab * config["num_experts_per_tok"], _INT64, read=(1, vocab), replicated=True)
    steps = []
    for layer, stride in enumerate(_strides(config)):
        routing = (
            table if layer < config.count_or_zero("num_hash_layers") else _whole(config["n_routed_experts"], _FP32)
        )
        experts = config.experts(layer, routing, MXFP4_STORAGE if fp4 else None)
        steps += [connection, *_v4_attention(config, layer, stride), connection, *experts]
    return [*steps, Step([_whole(streams * (streams * config.hidden + 1) + 1, _FP32)])]


def _strides(config: _Config) -> list[int]:
    """How many tokens each layer compresses into one entry, or 0."""
    strides = config.values.get("compress_ratios")
    if (
        not isinstance(strides, list)
        or len(strides) < config.layers
        or any(type(n) is not int or n < 0 for n in strides)
    ):
        raise MonolaneError(f"compress_ratios in the config must list a whole number for each layer, not {strides!r}")
    return strides[: config.layers]


def _v4_attention(config: _Config, layer: int, stride: int) -> list[Step]:
    hidden, heads, dim, q_rank = config.hidden, config["num_attention_heads"], config["head_dim"], config["q_lora_rank"]
    indexed, out_rank = stride == _INDEXED_STRIDE, config["o_lora_rank"]

    def compressor(width: int) -> list[Weight]:
        """Values and gates, a norm, and a bias for each place. An indexed layer's groups overlap."""
        rows = width * (2 if indexed else 1)
        return [_whole(2 * rows * hidden + width), _whole(stride * rows, _FP32)] if stride else []

    down = [config.matrix(layer, "attn.wq_a", q_rank, hidden, replicated=True), _whole(hidden + q_rank + dim)]
    down += [config.matrix(layer, "attn.wkv", dim, hidden, replicated=True), *compressor(dim)]
    up, search = [config.matrix(layer, "attn.wq_b", heads * dim, q_rank)], []
    caches = [Cache(dim, most_held=config["sliding_window"])]
    if indexed:
        index_heads, index_dim = config["index_n_heads"], config["index_head_dim"]
        down += [_whole(index_heads * hidden), *compressor(index_dim)]
        up.append(config.matrix(layer, "attn.indexer.wq_b", index_heads * index_dim, q_rank, replicated=True))
        search.append(Step(caches=[Cache(index_dim, stride)]))
        caches.append(Cache(dim, stride, most_read=config["index_topk"]))
    elif stride:
        caches.append(Cache(dim, stride))
    return [
        Step(down),
        Step(up),
        *search,
        Step([Weight(heads, _FP32)], caches, routed=indexed),
        Step([config.matrix(layer, "attn.wo_a", out_rank, heads * dim)]),
        Step([config.matrix(layer, "attn.wo_b", hidden, config["o_groups"] * out_rank)], summed=True),
    ]


FAMILIES: Mapping[str, Callable[[_Config], list[Step]]] = {
    "deepseek_v4": _deepseek_v4,
}


def sketch(name: str, gpus: int, whole: Mapping[str, Any], path: Path, quantization: Kind | None) -> Sketch:
    """`whole` is the config at `path`, whose `model_type` is one of `FAMILIES`."""
    if quantization:
        raise MonolaneError(f"{name} is not supported yet, so it is sized only as published: drop --quantization")
    config = _Config(whole, read_schemes(whole, path))
    vocab = config["vocab_size"]
    embedding = Step([Weight(vocab * config.hidden, read=(1, vocab))], summed=True)
    head = Step([Weight(vocab * config.hidden), _whole(config.hidden)], summed=True)
    steps = [embedding, *FAMILIES[whole["model_type"]](config), head]
    return Sketch(name, gpus, steps, config["num_attention_heads"], config["max_position_embeddings"], _CAVEAT)
