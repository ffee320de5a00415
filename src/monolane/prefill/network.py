"""A loaded model and its forward, in which this process's shards take turns at each block.

Outputs travel between processes in the model's type. A 16-bit sum rounds what one block adds, which costs less than
rounding the residual, as transformers does, and it is half the bytes.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import repeat

import torch
from torch import Tensor

from monolane.blocks.block import Batch, Block
from monolane.blocks.residual import Residual, ShardSum
from monolane.fused import hopper
from monolane.fused.paged_attention import MAX_CHUNKS
from monolane.jobs import Chunk, PageTables, Slots, Token
from monolane.memory.kinds import Memory, Paged, Recurrent, Span
from monolane.models.model import Drafter, Model
from monolane.peers import ALONE, Peers
from monolane.prefill.batches import BatchShape, batch_of
from monolane.prefill.graphs import Graphs
from monolane.prefill.lanes import side_by_side
from monolane.prefill.routes import Routes
from monolane.weights.parameters import Weights
from monolane.weights.tiles import LONG_TOKENS

_SCORED_LOGITS = 1 << 25  # `score` holds 128 MB of logits at a time
# Triton needs one length, but the libraries load other kernels for other sizes.
_WARM_TOKENS = (1, 16, 128, 1024, LONG_TOKENS)
# The sizes of the graphs. Above the largest, the GPU takes longer over a block than the host does to launch it.
_GRAPHED_TOKENS = (16, 32, 64, 96, *range(128, 1024, 64), *range(1024, 1537, 128))
_GRAPHED_CHUNKS = 8
_GRAPHED_STEP = 8  # the graphs that decode are for multiples of so many sequences


def top_logprobs(logits: Tensor, chosen: Sequence[int], top: int) -> list[Token]:
    """For each row of raw logits, its chosen token with that token's logprob and those of the `top` likeliest."""
    logprobs = logits.log_softmax(dim=1)
    first = torch.tensor(chosen, device=logits.device)[:, None]
    ids = torch.cat((first, logprobs.topk(min(top, logits.shape[1])).indices), dim=1)
    rows = zip(ids.tolist(), logprobs.gather(1, ids).tolist(), strict=True)
    return [Token(row[0], dict(zip(row, values, strict=True))) for row, values in rows]


def _update(output: Tensor | Residual) -> Tensor:
    assert isinstance(output, Tensor), "the block adds to the residual"
    return output


def _updates(outputs: Iterable[Tensor | Residual]) -> list[Tensor]:
    return list(map(_update, outputs))


def _with_side_layers(batch: Batch, block: Block, memories: Mapping[Memory | None, Iterator[Tensor]]) -> Batch:
    kinds = block.side_memories()
    return replace(batch, side_layers={kind: next(memories[kind]) for kind in kinds}) if kinds else batch


class Network:
    """`model` is split, and `weights` has the stages of each local shard. With peers, every method is collective."""

    def __init__(
        self,
        model: Model,
        weights: Sequence[Sequence[Weights]],
        pools: Mapping[Memory, Tensor],
        max_positions: int,
        peers: Peers = ALONE,
    ) -> None:
        self.model = model
        self.weights = weights
        self.pools = pools
        self.peers = peers
        self.max_positions = max_positions
        self.device = next(iter(pools.values())).device
        self.paged = [kind for kind in pools if isinstance(kind, Paged)]
        self._dtype = next(own.vectors["norm"] for own in weights[0] if "norm" in own.vectors).dtype
        self.states = [pool for kind, pool in pools.items() if isinstance(kind, Recurrent)]
        self.rope_tables = {rope: rope.table(max_positions, self.device) for rope in model.ropes}
        self.routes: Routes | None = None
        # How many chunks share one pass over the weights. The scheduler packs no more into a call of `prefill_chunks`.
        self.batched_chunks = MAX_CHUNKS if self.device.type == "cuda" else 1
        self._prefill_graphs: Graphs | None = None
        self._step_graphs: Graphs | None = None
        self._side_by_side = side_by_side(model, weights)
        # Lanes each have a residual. A batch that takes them together has half the tokens, to fit the working memory.
        self.token_cost = 2 if self._side_by_side else 1
        self._taps = model.drafter.taps if model.drafter else ()
        self._last_to_remember = max(index for index, stage in enumerate(model.stages) if stage.block.memory())

    def warm(self, max_batch: int = 0) -> None:
        """Compiles and loads the GPU's kernels, so that no request waits for that. It overwrites page 0 and slot 0.

        Where it can, it then captures graphs: of short prefills, and of decoding up to `max_batch` sequences.
        """
        if self.device.type != "cuda":
            return

        def run(tokens: int) -> None:
            zeros = [0] * min(tokens, self.max_positions)
            self.last_logits([Chunk(zeros, 0, [zeros] * len(self.paged), (0, 0))] * -(-tokens // len(zeros)))

        with torch.cuda.device(self.device):
            with hopper.compiling_ahead():
                run(1)
                run(LONG_TOKENS // self.token_cost)
            for tokens in _WARM_TOKENS:
                run(-(-tokens // self.token_cost))
            stages = zip(self.model.all_stages, self.weights[0], strict=True)
            if self.peers.count == 1 and all(stage.block.replayable(weights) for stage, weights in stages):
                self._capture(-(-max_batch // _GRAPHED_STEP) * _GRAPHED_STEP)
            torch.cuda.synchronize()

    @torch.inference_mode()
    def _capture(self, max_batch: int) -> None:
        def step(batch: Batch) -> None:
            self._step_logits[: len(batch.tokens)] = self._raw_logits(self._totals(self._run(batch, memory_only=False)))

        paged, pool = tuple(self.paged), torch.cuda.graph_pool_handle()
        shared = (self.rope_tables, self.max_positions, self.device, pool)
        most_tokens = _GRAPHED_TOKENS[-1] // self.token_cost
        shapes = [BatchShape(tokens, _GRAPHED_CHUNKS, paged) for tokens in _GRAPHED_TOKENS if tokens <= most_tokens]
        self._prefill_graphs = Graphs(partial(self._run, memory_only=True), shapes, *shared)
        if max_batch:
            self._step_logits = torch.empty((max_batch, self.model.vocab), dtype=torch.float32, device=self.device)
            shapes = [BatchShape(count, count, paged) for count in range(_GRAPHED_STEP, max_batch + 1, _GRAPHED_STEP)]
            self._step_graphs = Graphs(step, shapes, *shared)

    @contextmanager
    def recording_routes(self) -> Iterator[Routes]:
        """For the one sequence that runs inside the `with`.

        The kernel writes here too. Every shard chooses the same, so one process can record alone.
        """
        self.routes = Routes.empty(self.model, self.max_positions, self.device)
        try:
            yield self.routes
        finally:
            self.routes = None

    def prefill(
        self, tokens: Sequence[int], start: int, pages: PageTables, slots: Slots | None = None, following: int = 0
    ) -> None:
        """Writes the KV and state of `tokens`, which stand at `start` onwards, and computes nothing further."""
        self.prefill_chunks([Chunk(tokens, start, pages, slots, following)])

    @torch.inference_mode()
    def prefill_chunks(self, chunks: Sequence[Chunk]) -> None:
        """`prefill` for any number of sequences."""
        for group in self._groups(chunks):
            if not self._replay(self._prefill_graphs, group):
                self._run(self._batch(group), memory_only=True)

    @torch.inference_mode()
    def last_logits(self, chunks: Sequence[Chunk], tokens: Tensor | None = None) -> Tensor:
        """As `prefill_chunks`, but returns FP32 [chunk, vocab]: the logits that follow each chunk's last token.

        With chunks of one token, this is a step of batched decoding. Its `tokens` may then be given on the device, in
        place of the chunks' own, so that the host need not wait for them. The result is valid until the next call.
        """
        groups = self._groups(chunks)
        if len(groups) == 1 and self._replay(self._step_graphs, chunks, tokens):
            return self._step_logits[: len(chunks)]
        batches = list(map(self._batch, groups))
        if tokens is not None:
            for batch, own in zip(batches, tokens.split(self.batched_chunks), strict=True):
                batch.tokens.copy_(own)
        return self.logits(torch.cat([self._totals(self._run(b, memory_only=False))[b.last_rows] for b in batches]))

    @torch.inference_mode()
    def advance(
        self, tokens: Sequence[int], start: int, pages: PageTables, slots: Slots | None = None, following: int = 0
    ) -> Tensor:
        """As `prefill`, but goes on to return what `logits` reads: each token's residual, or its local lanes'."""
        (group,) = self._groups([Chunk(tokens, start, pages, slots, following)])
        return self._totals(self._run(self._batch(group), memory_only=False))

    @torch.inference_mode()
    def logits(self, residual: Tensor) -> Tensor:
        """FP32, for the whole vocabulary."""
        return self._raw_logits(residual).contiguous().float()

    def _raw_logits(self, residual: Tensor) -> Tensor:
        with torch.cuda.device_of(residual):
            heads = [stages[len(self.model.stages) - 1] for stages in self.weights]
            logits = self.model.head.logits(heads, residual, self.peers)
        return logits[:, : self.model.vocab]

    def score(
        self, tokens: Sequence[int], start: int, pages: PageTables, top: int, slots: Slots | None = None
    ) -> list[Token]:
        """See `Backend.score`."""
        scored: list[Token] = []
        residuals = self.advance(tokens[:-1], start, pages, slots, tokens[-1])
        for piece in residuals.split(max(1, _SCORED_LOGITS // self.model.vocab)):
            first = 1 + len(scored)
            scored += top_logprobs(self.logits(piece), tokens[first : first + len(piece)], top)
        return scored

    @torch.inference_mode()
    def copy_state(self, source_slot: int, target_slot: int) -> None:
        for pool in self.states:
            pool[:, target_slot] = pool[:, source_slot]

    def spans(self, start: int, end: int, pages: PageTables) -> dict[Paged, Span]:
        spans = {}
        for kind, table in zip(self.paged, pages, strict=True):
            count = -(-end // kind.page_tokens)
            assert count <= len(table) and end <= self.max_positions, "the fused kernels check no bounds"
            spans[kind] = Span(start, end, torch.tensor(table[:count], device=self.device), kind.page_tokens)
        return spans

    def _groups(self, chunks: Sequence[Chunk]) -> list[Sequence[Chunk]]:
        """The chunks of each batch."""
        assert all(chunk.end <= self.max_positions for chunk in chunks), "the fused kernels check no bounds"
        assert not self.states or all(chunk.slots for chunk in chunks), "a model with recurrent state needs its slots"
        return [chunks[first : first + self.batched_chunks] for first in range(0, len(chunks), self.batched_chunks)]

    def _batch(self, chunks: Sequence[Chunk]) -> Batch:
        return batch_of(chunks, self.paged, self.rope_tables, self.device)

    def _replay(self, graphs: Graphs | None, chunks: Sequence[Chunk], tokens: Tensor | None = None) -> bool:
        return graphs is not None and self.routes is None and graphs.replay(chunks, tokens)

    def _totals(self, residuals: Sequence[Residual]) -> Tensor:
        totals = [residual.total() for residual in residuals]
        return torch.stack(totals, dim=1) if self.model.lanes else totals[0]

    def _run(self, batch: Batch, memory_only: bool) -> Sequence[Residual]:
        """The local lanes' residuals, or the one that shards have in common."""
        if self._side_by_side:
            with torch.cuda.device_of(batch.tokens):
                return self._run_lanes(self._side_by_side, batch, memory_only)
        model, shards = self.model, len(self.weights)
        memories: dict[Memory | None, Iterator[Tensor]] = {
            kind: iter(pool.unbind()) for kind, pool in self.pools.items()
        }
        memories[None] = repeat(torch.empty(0, device=self.device))
        shape = (shards if model.lanes else 1, len(batch.tokens), model.head.hidden)
        residuals = list(map(Residual, torch.zeros(shape, dtype=torch.float32, device=self.device)))
        delayed: dict[int, Tensor] = {}  # what each lane will get from the rest, by the stage that gave it
        taps: dict[int, Tensor] = {}
        last = max(self._last_to_remember, *self._taps, 0) if memory_only else len(model.stages) - 2
        with torch.cuda.device_of(batch.tokens):  # Triton launches on the thread's current device
            for index, stage in enumerate(model.stages[: last + 1]):
                if self.routes is not None:
                    (span,) = batch.spans[self.paged[0]].each
                    batch = replace(batch, choices=self.routes.of_block(index)[span.start : span.end])
                layers = memories[stage.block.memory()]
                inputs = residuals if model.lanes else residuals * shards
                calls = [
                    (own[index], x, _with_side_layers(batch, stage.block, memories), next(layers))
                    for own, x in zip(self.weights, inputs, strict=True)
                ]
                if memory_only and index == last and index not in self._taps:
                    for call in calls:
                        stage.block.remember(*call)
                    break
                outputs = [stage.block.forward(*call) for call in calls]
                if isinstance(outputs[0], Residual):
                    residuals = [outputs[0]]
                else:
                    updates = self._sum(_updates(outputs), stage.shard_sum, index, delayed)
                    for residual in reversed(residuals):
                        residual.add(updates.pop())
                del calls, inputs, outputs  # so that the next block can free them
                if model.drafter and index in self._taps:
                    taps[index] = residuals[0].tap(model.drafter.tapped, self._dtype)
            if model.drafter:
                batch = replace(batch, tokens=batch.following, taps=tuple(taps[index] for index in self._taps))
                self._remember_for_drafts(model.drafter, batch, memories)
        return residuals

    def _run_lanes(self, weights: Sequence[Weights], batch: Batch, memory_only: bool) -> Sequence[Residual]:
        """The same with one launch for all lanes, whose rows follow one another."""
        (embedding, *stages, _), lanes = self.model.stages, len(self.weights)
        nothing = torch.empty(0, device=self.device)
        memories = {kind: iter(pool.split(lanes)) for kind, pool in self.pools.items()}
        delayed: dict[int, Tensor] = {}
        empty = Residual(nothing)
        rows = torch.stack(_updates(embedding.block.forward(own[0], empty, batch, nothing) for own in self.weights))
        residual = Residual(self._lane_sum(rows, embedding.shard_sum, 0, delayed).float().flatten(0, 1))
        for index, (stage, own) in enumerate(zip(stages, weights, strict=True), 1):
            call = (own, residual, batch, next(memories[kind]) if (kind := stage.block.memory()) else nothing)
            if memory_only and index == self._last_to_remember:
                stage.block.remember(*call)
                break
            rows = _update(stage.block.forward(*call)).unflatten(0, (lanes, -1))
            residual.add(self._lane_sum(rows, stage.shard_sum, index, delayed).contiguous().flatten(0, 1))
        return [Residual(own) for own in residual.total().chunk(lanes)]

    def _remember_for_drafts(
        self, drafter: Drafter, batch: Batch, memories: Mapping[Memory | None, Iterator[Tensor]]
    ) -> None:
        """Writes the drafter's keys and values. The batch has the token that follows each position."""
        first, nothing = len(self.model.stages), next(memories[None])
        (_, embedding), *blocks = enumerate((stage.block for stage in drafter.stages), first)
        rows = _updates(embedding.forward(own[first], Residual(nothing), batch, nothing) for own in self.weights)
        context = Residual(self._sum(rows, ShardSum(now=True), first, {})[0].float())
        for index, block in blocks:
            if index - first < drafter.context_stages:
                output = block.forward(self.weights[0][index], context, batch, nothing)
                assert isinstance(output, Residual), "every shard makes the whole context"
                context = output
            elif kind := block.memory():
                for own in self.weights:
                    block.remember(own[index], context, _with_side_layers(batch, block, memories), next(memories[kind]))

    def _sum(self, outputs: list[Tensor], rule: ShardSum, index: int, delayed: dict[int, Tensor]) -> list[Tensor]:
        """What each residual adds."""
        if not self.model.lanes:
            return [self.peers.add(outputs[0] if len(outputs) == 1 else torch.stack(outputs).sum(dim=0))]
        return list(self._lane_sum(torch.stack(outputs), rule, index, delayed).unbind())

    def _lane_sum(self, own: Tensor, rule: ShardSum, index: int, delayed: dict[int, Tensor]) -> Tensor:
        """Both are [local lane, token, hidden]. One sum over the processes serves this stage and a later one."""
        if rule.now or rule.kept:
            total = self.peers.add(own.sum(dim=0))
            if rule.kept:
                delayed[index] = total - own
            if rule.now:
                own = total.expand_as(own)
        if rule.own != 1:
            own = own * rule.own
        if rule.delay:
            own = delayed.pop(index - rule.delay).add_(own)
        return own
