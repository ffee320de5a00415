"""What the oracle changes in transformers' Qwen4: its indexers take our choices, and its table is never held whole."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from monolane.check.adapter import Adapter
from monolane.check.routing import Ranking, RouterHook
from monolane.checkpoint.folder import Checkpoint
from monolane.checkpoint.offloadable import Parts
from monolane.models.draft_stages import MtpModules
from monolane.models.ngram import stored_table
from monolane.weights.codes import FP8, e2m1_weights, nibbles, weights_of

_SCORED_QUERIES = 1024


class Qwen4Adapter(Adapter):
    joint_mtp_norm = True  # as in vLLM and SGLang. Transformers' `MtpLayerHC` takes each stream alone
    plain_modules = (
        *Adapter.plain_modules,
        *("index_qk_proj", "input_mix_weight_down", "input_mix_weight_up", "block_inject_weight"),
    )

    def attention(self) -> str:
        """Its indexers work on whole masks, so the queries cannot go in pieces."""
        return "sdpa"

    def complete(self, model: Any, checkpoint: Checkpoint, device: torch.device) -> None:
        config = checkpoint.config
        for number, layer in enumerate(model.model.layers):
            code = sys.modules[type(layer).__module__]
            if config.model_type == "qwen4_text" and hasattr(layer.mlp, "experts"):  # this version has no dense Qwen4
                with torch.device("meta"):
                    layer.mlp = type(layer.mlp.shared_expert)(config, config.intermediate_size).to(model.dtype)
            if getattr(layer, "ple", None) is None:
                continue
            hashes, module = layer.ple.ple_embedding, f"{checkpoint.body}layers.{number}.ple.ple_embedding"
            multipliers = code._build_layer_multipliers(
                config.vocab_size, config.ngram_size, hashes.ple_layer_index, config.seed
            )
            buffers = {
                "layer_multipliers": multipliers.tolist(),
                "ngram_heads_vocab_sizes": hashes.head_vocab_sizes,
                "ngram_heads_offsets": hashes.head_offsets,
            }
            for name, values in buffers.items():
                setattr(hashes, name, torch.tensor(checkpoint.integers(f"{module}.{name}", values), device=device))
            hashes.ngram_embedding = StoredRows(
                checkpoint, f"{module}.ngram_embedding", hashes.ngram_embedding.weight, device
            )

    def hold_tables(self, model: Any) -> None:
        for module in model.modules():
            if isinstance(module, StoredRows):
                module.hold()

    def hook_tap(self, decoder: Any, tap: int | None, keep: Callable[[Tensor], None]) -> None:
        """A tap is what a layer's first connection gives its block, or after the last layer what the head gets."""
        if tap is None:
            decoder.hyper_connection_mixer.register_forward_pre_hook(lambda _, given: keep(given[0]))
        elif tap == len(decoder.layers):
            decoder.hyper_connection_mixer.register_forward_hook(lambda _, given, output: keep(output))
        else:
            decoder.layers[tap].attn_hyper_connection.register_forward_hook(lambda _, given, output: keep(output[0]))

    def hook_indexer(self, indexer: Any, hook: RouterHook) -> None:
        indexer.forward = partial(_select, indexer, hook)

    def configure_draft_layer(self, config: Any, modules: MtpModules) -> tuple[str, dict[str, str]]:
        config.layer_types = [next(kind for kind in config.layer_types if kind != "linear_attention")]
        config.ple_layer_ids = []
        return "sdpa", {"hyper_connection_mixer": modules.norm}


class StoredRows(nn.Module):
    """An embedding that goes through its stored table for each call, unless it has been told to `hold` it."""

    def __init__(self, checkpoint: Checkpoint, module: str, empty: Tensor, device: torch.device) -> None:
        super().__init__()
        self._source, self._table = checkpoint.tensors, stored_table(checkpoint, module, *empty.shape)
        self.weight = torch.empty((0, empty.shape[1]), dtype=empty.dtype, device=device)

    def hold(self) -> None:
        rows = sum(shape[0] for _, shape in self._table.values)
        self.weight = self(torch.arange(rows, device=self.weight.device))

    def forward(self, ids: Tensor) -> Tensor:
        if len(self.weight):
            return self.weight[ids]
        table, (wanted, places) = self._table, ids.unique(return_inverse=True)
        rows = torch.cat(list(self._rows(table.values, wanted)))
        if table.coding == "nvfp4":
            scales = torch.cat(list(self._rows(table.scales, wanted))).to(FP8).float()
            rows = e2m1_weights(nibbles(rows), scales * table.factor)
        elif table.coding:
            rows = rows.to(FP8).float() * table.factor
        return rows.to(self.weight.dtype)[places]

    def _rows(self, parts: Parts, wanted: Tensor) -> Iterator[Tensor]:
        first = 0
        for name, shape in parts:
            for slab in map(weights_of, self._source.slabs(name, shape, wanted.device)):
                own = wanted[(wanted >= first) & (wanted < first + len(slab))] - first
                yield slab.view(torch.uint8)[own].view(slab.dtype)
                first += len(slab)


def _select(
    indexer: Any,
    hook: RouterHook,
    hidden_states: Tensor,
    position_embeddings: Any,
    attention_mask: Tensor,
    *_: Any,
    **__: Any,
) -> Tensor:
    """What each query sees of a whole text: positions, or a mask for a version of transformers that passes one."""
    stride, own = indexer.compress_ratio, torch.arange(hidden_states.shape[1], device=hidden_states.device)[:, None]
    groups: Tensor = hook(Ranking(_scores(indexer, hidden_states, *position_embeddings)))
    groups = torch.cat((groups, (own + 1) // stride), dim=1)
    positions: Tensor = (groups[:, :, None] * stride + torch.arange(stride, device=own.device)).flatten(1)
    positions = positions.masked_fill_((positions < 0) | (positions > own), -1)
    if attention_mask.ndim < 4:
        return positions[None].int()
    mask = torch.zeros((len(own), len(own) + 1), dtype=torch.bool, device=own.device)
    return mask.scatter_(1, positions + 1, True)[None, None, :, 1:]


def _scores(indexer: Any, hidden_states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """By the indexer's own modules. Its forward has no place where they could be taken from in every version."""
    rotate, stride = sys.modules[type(indexer).__module__].apply_rotary_pos_emb, indexer.compress_ratio
    heads = indexer.index_qk_proj(hidden_states).unflatten(2, (-1, indexer.index_head_dim))
    queries = rotate(indexer.q_layernorm(heads[:, :, :-1]), cos=cos, sin=sin, unsqueeze_dim=2)[0].float()
    whole = len(queries) // stride * stride
    means = heads[:, :whole, -1:].unflatten(1, (-1, stride)).float().mean(dim=2).to(heads.dtype)
    keys = rotate(indexer.k_layernorm(means), cos=cos[:, :whole:stride], sin=sin[:, :whole:stride], unsqueeze_dim=2)
    scores = torch.cat([(some @ keys[0, :, 0].float().T).relu_().sum(dim=1) for some in queries.split(_SCORED_QUERIES)])
    ends = torch.arange(stride - 1, whole, stride, device=scores.device)
    return scores.masked_fill_(ends > torch.arange(len(scores), device=scores.device)[:, None], -torch.inf)
