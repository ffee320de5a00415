"""The PyTorch forward of a sharded model: this process's shards take turns at each block, and their outputs mix.

Outputs travel between processes in the model's type. A 16-bit sum rounds what one block adds, which costs less than
rounding the residual, as transformers does, and it is half the bytes.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from monolane.backends.loading import local_shards
from monolane.backends.peers import Peers
from monolane.blocks import Attention, DeltaNet, Embedding, Experts, Head, Mlp
from monolane.blocks.cache import Span
from monolane.blocks.mixing import Mix
from monolane.blocks.residual import Residual
from monolane.blocks.weights import Weights
from monolane.models.model import Model


class Shards:
    def __init__(self, model: Model, weights: Sequence[Sequence[Weights]], peers: Peers) -> None:
        self._model = model
        self._peers = peers
        self._local = local_shards(model, peers)
        self._stages = list(zip(model.stages, zip(*weights, strict=True), strict=True))

    def run(
        self,
        tokens: Tensor,
        span: Span,
        layers: Sequence[Tensor],
        states: Sequence[Tensor],
        routes: Mapping[int, Tensor],
        cache_only: bool,
    ) -> Sequence[Residual]:
        """The local lanes' residuals, or the one that shards have in common. `layers` and `states` are shard-major."""
        caches, memories = self._by_layer(layers), self._by_layer(states)
        residuals = self._embed(tokens)
        read = residuals if self._model.lanes else residuals * len(self._local)
        others: dict[int, Tensor] = {}  # what each lane will get from the rest, by the stage that gave it
        for index, (stage, weights) in enumerate(self._stages):
            match block := stage.block:
                case Attention():
                    shards = zip(weights, read, caches.pop(0), strict=True)
                    if cache_only and index == self._model.last_to_remember:
                        for own, residual, cache in shards:
                            block.project(own, residual, span, cache)
                        break
                    outputs = [block.forward(own, residual, span, cache) for own, residual, cache in shards]
                case DeltaNet():
                    outputs = [block.forward(*each) for each in zip(weights, read, memories.pop(0), strict=True)]
                case Mlp():
                    outputs = [block.forward(*each) for each in zip(weights, read, strict=True)]
                case Experts():
                    outputs = [block.forward(*each, routes.get(index)) for each in zip(weights, read, strict=True)]
                case _:
                    continue
            updates = self._mixed(outputs, stage.mix, index, others) if self._model.lanes else [self._sum(outputs)]
            for residual, update in zip(residuals, updates, strict=True):
                residual.add(update)
        return residuals

    def logits(self, residual: Tensor) -> Tensor:
        """For the whole vocabulary, from [tokens, hidden] or, with lanes, [tokens, local lane, hidden]."""
        stage, weights = self._stages[-1]
        head = stage.block
        assert isinstance(head, Head)
        if head.merge == "sum":
            residual = self._peers.add(residual.sum(dim=1))
        residuals = residual.unbind(1) if residual.ndim == 3 else [residual] * len(weights)
        inputs = [head.normalized(*each) for each in zip(weights, residuals, strict=True)]
        if head.merge == "mean":
            total = self._peers.add(torch.stack(inputs).sum(dim=0, dtype=torch.float32))
            inputs = [total.div_(self._model.shards).to(inputs[0].dtype)] * len(weights)
        local = torch.cat([head.scores(*each) for each in zip(weights, inputs, strict=True)], dim=1)
        return torch.cat(list(self._peers.gather(local)), dim=1)[:, : self._model.vocab].contiguous().float()

    def _embed(self, tokens: Tensor) -> list[Residual]:
        stage, weights = self._stages[0]
        block = stage.block
        assert isinstance(block, Embedding)
        rows = self._sum([block.owned(own, tokens, shard) for own, shard in zip(weights, self._local, strict=True)])
        count = len(self._local) if self._model.lanes else 1
        return [Residual(rows.to(torch.float32, copy=True)) for _ in range(count)]

    def _by_layer(self, memory: Sequence[Tensor]) -> list[Sequence[Tensor]]:
        layers = len(memory) // len(self._local)
        return [memory[layer::layers] for layer in range(layers)]

    def _sum(self, outputs: Sequence[Tensor]) -> Tensor:
        """Over all shards. It may overwrite a lone output."""
        return self._peers.add(outputs[0] if len(outputs) == 1 else torch.stack(list(outputs)).sum(dim=0))

    def _mixed(self, outputs: list[Tensor], mix: Mix, index: int, others: dict[int, Tensor]) -> Sequence[Tensor]:
        """What each local lane adds. One sum over the processes serves both this stage and the later one."""
        own = torch.stack(outputs)
        if mix.now or mix.kept:
            total = self._peers.add(own.sum(dim=0))
            if mix.kept:
                others[index] = total - own
            if mix.now:
                own = total.expand_as(own)
        if mix.own != 1:
            own = own * mix.own
        if mix.delay:
            own = others.pop(index - mix.delay).add_(own)
        return own.unbind()
