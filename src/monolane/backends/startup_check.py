"""A few tokens through the kernel and through PyTorch, before a card that the kernel has never run on is trusted.

Narrow passes are compared with PyTorch: the logits, and the keys and values of every layer, since a deep model
amplifies rounding and its first layers do not. How much it amplifies is measured, by running PyTorch again with its
norms' gains nudged. A router's near-tie spoils single positions and a wrong kernel all, so the best of several counts.
Wide passes must repeat the narrow ones bit for bit, which shows a fault that strikes only now and then.
"""

import math
import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from monolane.blocks.attention import LEAD_PAGES
from monolane.jobs import Job, JobError, Run, Slots
from monolane.memory.kinds import Paged
from monolane.prefill.network import Network
from monolane.sampling import Sampling
from monolane.weights.parameters import Weights

Launch = Callable[[Network, Sequence[Job]], Run]
"""Runs the kernel on this network's pages and state."""

_PASSES = 12  # half before the position from which attention is split, and half after; even, for the slots' sake
_MAX_RATIO = 2.0  # of the kernel's error to the nudge's. A sound kernel's is about 0.5
_TEXTS = 2  # recurrent state carries a near-tie on to later positions, so a mismatch must show on another text too
_MATCH_TOKENS = 24  # a repeat this long is drafted in any model
_REDONE = (0, -1, -1, 0, -1, 0, 0, -1)  # by each column of a wide pass. Columns 1, 2 or 4 apart differ somewhere
# Slots of recurrent state: the context's, the two that a sequence takes turns at, and one that nothing reads.
_CONTEXT, _EVEN, _ODD, _UNREAD = range(4)


class StartupCheck:
    """It has pages and slots of its own. With peers it is collective, and every rank takes the same steps."""

    def __init__(self, loaded: Network, dtype: torch.dtype, launch: Launch) -> None:
        model, peers = loaded.model, loaded.peers
        sizes = model.cache_sizes(dtype, processes=peers.count)
        capacity = sizes.capacity(LEAD_PAGES + 1, _UNREAD + 1)
        self._start = LEAD_PAGES * capacity.page_tokens - _PASSES // 2
        self._end = self._start + _PASSES
        self._pages = capacity.lone_pages(self._end)
        self._tokens: list[int] = []
        pools = sizes.allocate(capacity, loaded.device)
        self._network, self._nudged = (
            Network(model, weights, pools, self._end, peers) for weights in (loaded.weights, _nudge(loaded.weights))
        )
        self._spans = self._network.spans(self._start, self._end, self._pages)
        self._dtype = dtype
        self._peers = peers
        self._launch = launch

    @torch.inference_mode()
    def fault(self) -> str | None:
        """What is wrong, if anything is on any rank."""
        for seed in range(_TEXTS):
            self._prefill(seed)
            expected, nudged = self._in_pytorch(self._network), self._in_pytorch(self._nudged)
            narrow = self._in_kernel(drafts=False)
            mismatch = self._mismatch(narrow, expected, nudged)
            wide, drafted = self._wide_fault(narrow), self._drafts_fault(narrow)
            if self._on_any_rank(wide or drafted):
                break
            if not self._on_any_rank(mismatch):
                return None
        return mismatch or wide or drafted or "another rank's results are wrong"

    def _on_any_rank(self, fault: str | None) -> bool:
        return not self._peers.least(int(fault is None))

    def _prefill(self, seed: int) -> None:
        self._tokens = random.Random(seed).choices(range(self._network.model.vocab), k=self._end)
        self._tokens[: _MATCH_TOKENS + _PASSES] = self._tokens[self._start - _MATCH_TOKENS :]
        self._network.prefill(self._tokens[: self._start], 0, self._pages, (_CONTEXT, _CONTEXT))

    def _in_pytorch(self, network: Network) -> dict[str, Tensor]:
        self._rewind()
        residual = network.advance(self._tokens[self._start :], self._start, self._pages, (_EVEN, _ODD))
        return self._cached() | {"logits": network.logits(residual)}

    def _in_kernel(self, *, drafts: bool) -> dict[str, Tensor]:
        self._rewind()
        job = replace(self._job(0, _PASSES, (_EVEN, _ODD)), forced=self._tokens[self._start + 1 :], speculate=drafts)
        (logits,), _ = self._run([job])
        return self._cached() | {"logits": logits}

    def _mismatch(
        self, narrow: dict[str, Tensor], expected: dict[str, Tensor], nudged: dict[str, Tensor]
    ) -> str | None:
        if not all(each["logits"].isfinite().all() for each in (expected, nudged)):
            return "PyTorch's own logits are NaN or infinite, so the weights are damaged or overflow in this dtype"
        for name, ratio in zip(expected, self._ratios(narrow, expected, nudged), strict=True):
            if not ratio <= _MAX_RATIO:
                how = f"are {ratio:.1f} times as far from PyTorch's as rounding explains"
                return f"its {name} {how if math.isfinite(ratio) else 'are NaN or infinite'}"
        return None

    def _ratios(self, narrow: dict[str, Tensor], expected: dict[str, Tensor], nudged: dict[str, Tensor]) -> list[float]:
        def norms(rows_of: Callable[[str], Tensor]) -> Tensor:
            return torch.stack([rows_of(name).norm(dim=1) for name in expected])

        errors = norms(lambda name: narrow[name] - expected[name]).unflatten(1, (2, -1)).amin(dim=2).amax(dim=1)
        noise = norms(lambda name: nudged[name] - expected[name]).median(dim=1).values
        last_place = norms(expected.__getitem__).mean(dim=1) * torch.finfo(self._dtype).eps / 2
        return list((errors / noise.maximum(last_place).clamp_min(torch.finfo().tiny)).tolist())

    def _wide_fault(self, narrow: dict[str, Tensor]) -> str | None:
        """Runs the first and the last narrow pass again, whose states are still there, and lets the sampler choose."""
        first, last = self._job(0, 1, (_CONTEXT, _UNREAD)), self._job(_PASSES - 1, 1, (_UNREAD, _ODD))
        logits, chosen = self._run([(first, last)[step] for step in _REDONE])
        rows = torch.cat(logits)
        if not _identical(self._cached() | {"logits": rows}, narrow | {"logits": narrow["logits"][list(_REDONE)]}):
            return "its wide passes differ from its narrow ones"
        if chosen != [[best] for best in rows.argmax(dim=1).tolist()]:
            return "its sampler does not choose the likeliest token"
        return None

    def _drafts_fault(self, narrow: dict[str, Tensor]) -> str | None:
        if not _identical(self._in_kernel(drafts=True), narrow):
            return "its passes with drafts differ from those without"
        return None

    def _job(self, step: int, passes: int, slots: Slots) -> Job:
        tokens = self._tokens[: self._start + step + 1]
        return Job(
            tokens=tokens,
            prompt_tokens=len(tokens),
            pages=self._pages,
            slots=slots,
            max_tokens=passes,
            sampling=Sampling(),
        )

    def _run(self, jobs: Sequence[Job]) -> tuple[tuple[Tensor, ...], list[list[int]]]:
        """Each job's logits and tokens. Each rank writes the logits of its own part of the vocabulary."""
        shape = (len(jobs), jobs[0].max_tokens, self._network.model.vocab)
        logits = torch.zeros(shape, dtype=torch.float32, device=self._network.device)
        run = self._launch(self._network, [replace(j, logits=own) for j, own in zip(jobs, logits, strict=True)])
        chosen: list[list[int]] = [[] for _ in jobs]
        with suppress(JobError):  # the logits show it
            while not run.over:
                for ids, tokens in zip(chosen, run.read(), strict=True):
                    ids += [token.id for token in tokens]
        return self._peers.add(logits).unbind(), chosen

    def _rewind(self) -> None:
        """To the end of the context. What comes after it is NaN until it is written."""
        for kind, positions in self._spans.items():
            pool, span = self._network.pools[kind], positions.entries(kind.stride)
            blank = pool.new_full((span.end - span.start, kind.heads, kind.head_dim), math.nan)
            for layer in pool:
                span.store(layer, *[blank] * len(kind.parts))
        self._network.copy_state(_CONTEXT, _EVEN)

    def _cached(self) -> dict[str, Tensor]:
        """FP32 rows, one for each pass."""
        layers = {kind: iter(self._network.pools[kind]) for kind in self._spans}
        kinds, rows = (stage.block.memory() for stage in self._network.model.stages), {}
        for number, kind in enumerate(kind for kind in kinds if isinstance(kind, Paged)):
            for shard in range(len(self._network.weights)):
                where = f"in attention layer {number}" + (f" of shard {shard}" if shard else "")
                for part, values in zip(
                    kind.parts, self._spans[kind].load(next(layers[kind]), self._start), strict=True
                ):
                    rows[f"{part} {where}"] = values[0].flatten(1).float()
        return rows


def _nudge(weights: Sequence[Sequence[Weights]]) -> list[list[Weights]]:
    """The same matrices, with each block's input off by about its last place, as several roundings leave it."""
    generator = torch.Generator().manual_seed(0)

    def nudged(block: Weights) -> Weights:
        if (gain := block.vectors.get("norm")) is None:
            return block
        noise = torch.randn(gain.shape, generator=generator, device="cpu").to(gain.device) * torch.finfo(gain.dtype).eps
        return replace(block, vectors=block.vectors | {"norm": (gain * (1 + noise)).to(gain.dtype)})

    return [[nudged(block) for block in shard] for shard in weights]


def _identical(one: dict[str, Tensor], other: dict[str, Tensor]) -> bool:
    return all(torch.equal(one[name], other[name]) for name in one)
