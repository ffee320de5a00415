"""A loaded model and its PyTorch forward: every backend's prefill, and all of the torch backend's arithmetic."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from monolane.backends.capacity import Capacity
from monolane.backends.peers import ALONE, Peers
from monolane.backends.protocol import Slots, Token
from monolane.backends.shards import Shards
from monolane.blocks import Attention, DeltaNet, Embedding, Experts, Head, Mlp
from monolane.blocks.cache import Span
from monolane.blocks.residual import Residual
from monolane.blocks.weights import Weights
from monolane.models.model import Model

_SCORED_LOGITS = 1 << 25  # `score` holds 128 MB of logits at a time
_WARM_TOKENS = (1, 16, 128, 1024)  # Triton needs one length, but the libraries load other kernels for other sizes


def top_logprobs(logits: Tensor, chosen: Sequence[int], top: int) -> list[Token]:
    """For each row of raw logits, its chosen token with that token's logprob and those of the `top` likeliest."""
    logprobs = logits.log_softmax(dim=1)
    first = torch.tensor(chosen, device=logits.device)[:, None]
    ids = torch.cat((first, logprobs.topk(min(top, logits.shape[1])).indices), dim=1)
    rows = zip(ids.tolist(), logprobs.gather(1, ids).tolist(), strict=True)
    return [Token(row[0], dict(zip(row, values, strict=True))) for row, values in rows]


class Network:
    """In a model with recurrent state, a sequence has two `slots`: its state after n tokens is in `slots[n % 2]`.

    `model` is split, and `weights` has the stages of each local shard. With peers, every method is collective.
    """

    def __init__(
        self,
        model: Model,
        weights: Sequence[Sequence[Weights]],
        pool: Tensor,
        max_positions: int,
        states: Tensor | None = None,
        peers: Peers = ALONE,
    ) -> None:
        self.model = model
        self.peers = peers
        self.pool = pool
        self.states = states
        self.routes: Tensor | None = None
        self.rope_table = model.rope.table(max_positions, pool.device)
        self._page_tokens = model.cache_shape.page_tokens
        self._stages = [(stage.block, loaded) for stage, loaded in zip(model.stages, weights[0], strict=True)]
        self._shards = Shards(model, weights, peers) if model.shards > 1 else None
        self._layers = pool.unbind()

    @classmethod
    def ready(
        cls,
        model: Model,
        weights: Sequence[Sequence[Weights]],
        capacity: Capacity,
        dtype: torch.dtype,
        device: torch.device,
        peers: Peers,
    ) -> "Network":
        """With new pools of this capacity, and warm."""
        pool = model.cache_shape.allocate(capacity.page_count, dtype, device, len(weights))
        states = model.state_shape.allocate(capacity.state_slots, device, len(weights)) if model.state_shape else None
        network = cls(model, weights, pool, capacity.max_positions, states, peers)
        network.warm()
        return network

    def warm(self) -> None:
        """Compiles and loads the GPU's kernels, so that no request waits for that. It overwrites page 0 and slot 0."""
        if not self.pool.is_cuda:
            return
        for tokens in _WARM_TOKENS:
            zeros = [0] * min(tokens, len(self.rope_table))
            residual = self.advance(zeros, 0, pages=zeros, slots=(0, 0))
        self.logits(residual[-1:])
        torch.cuda.synchronize(self.pool.device)

    @contextmanager
    def recording_routes(self) -> Iterator[Tensor]:
        """int16 [position, layer, choice]: the experts of the one sequence that runs inside the block; -1 if none ran.

        The kernel writes here too. Every shard chooses the same, so one process can record alone.
        """
        chosen = max((block.chosen for block, _ in self._stages if isinstance(block, Experts)), default=0)
        shape = (len(self.rope_table), len(self._stages) // 2 - 1, chosen)
        self.routes = torch.full(shape, -1, dtype=torch.int16, device=self.pool.device)
        try:
            yield self.routes
        finally:
            self.routes = None

    def prefill(self, tokens: Sequence[int], start: int, pages: Sequence[int], slots: Slots | None = None) -> None:
        """Writes the KV and state of `tokens`, which stand at `start` onwards, and computes nothing further."""
        self._run(tokens, start, pages, slots, cache_only=True)

    @torch.inference_mode()
    def advance(self, tokens: Sequence[int], start: int, pages: Sequence[int], slots: Slots | None = None) -> Tensor:
        """As `prefill`, but goes on to return what `logits` reads: each token's residual, or its local lanes'."""
        totals = [residual.total() for residual in self._run(tokens, start, pages, slots, cache_only=False)]
        return torch.stack(totals, dim=1) if self.model.lanes else totals[0]

    @torch.inference_mode()
    def copy_state(self, source_slot: int, target_slot: int) -> None:
        assert self.states is not None
        self.states[target_slot] = self.states[source_slot]

    def _layer_states(self, start: int, end: int, slots: Slots | None) -> Sequence[Tensor]:
        """The state at `start`, put where the state at `end` belongs, for the layers to advance in place."""
        if self.model.state_shape is None:
            return ()
        assert self.states is not None and slots is not None, "a model with recurrent state needs its slots"
        source, target = slots[start % 2], slots[end % 2]
        if start == 0:
            self.states[target].zero_()
        elif source != target:
            self.copy_state(source, target)
        return self.states[target].unbind()

    def _stage_routes(self, start: int, end: int) -> Mapping[int, Tensor]:
        """By the index of each layer's second stage."""
        layers = () if self.routes is None else self.routes[start:end].unbind(1)
        return {2 * layer + 2: routes for layer, routes in enumerate(layers)}

    @torch.inference_mode()
    def _run(
        self, tokens: Sequence[int], start: int, pages: Sequence[int], slots: Slots | None, cache_only: bool
    ) -> Sequence[Residual]:
        end = start + len(tokens)
        page_count = -(-end // self._page_tokens)
        assert page_count <= len(pages) and end <= len(self.rope_table), "the fused kernels check no bounds"
        page_numbers = torch.tensor(pages[:page_count], device=self.pool.device)
        span = Span(start, end, page_numbers, self._page_tokens, self.rope_table)
        ids, states = torch.tensor(tokens, device=self.pool.device), self._layer_states(start, end, slots)
        routes = self._stage_routes(start, end)
        with torch.cuda.device_of(self.pool):  # Triton launches on the thread's current device
            if self._shards:
                return self._shards.run(ids, span, self._layers, states, routes, cache_only)
            return [self._run_whole(ids, span, iter(states), routes, cache_only)]

    def _run_whole(
        self, tokens: Tensor, span: Span, states: Iterator[Tensor], routes: Mapping[int, Tensor], cache_only: bool
    ) -> Residual:
        """Prefill is bound by the host, so a model of one shard pays nothing for mixing."""
        layers = iter(self._layers)
        for index, (block, weights) in enumerate(self._stages):
            match block:
                case Embedding():
                    residual = Residual(block.forward(weights, tokens))
                case Attention():
                    layer = next(layers)
                    if cache_only and index == self.model.last_to_remember:
                        block.project(weights, residual, span, layer)
                        break
                    residual.add(block.forward(weights, residual, span, layer))
                case DeltaNet():
                    residual.add(block.forward(weights, residual, next(states)))
                case Mlp():
                    residual.add(block.forward(weights, residual))
                case Experts():
                    residual.add(block.forward(weights, residual, routes.get(index)))
        return residual

    @torch.inference_mode()
    def logits(self, residual: Tensor) -> Tensor:
        """FP32, for the whole vocabulary."""
        head, weights = self._stages[-1]
        assert isinstance(head, Head)
        with torch.cuda.device_of(self.pool):
            return self._shards.logits(residual) if self._shards else head.forward(weights, residual)

    def score(
        self, tokens: Sequence[int], start: int, pages: Sequence[int], top: int, slots: Slots | None = None
    ) -> list[Token]:
        """See `Backend.score`."""
        scored: list[Token] = []
        for piece in self.advance(tokens[:-1], start, pages, slots).split(max(1, _SCORED_LOGITS // self.model.vocab)):
            first = 1 + len(scored)
            scored += top_logprobs(self.logits(piece), tokens[first : first + len(piece)], top)
        return scored
