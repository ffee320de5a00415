"""What drafts cost. From this, and from how many are accepted, the kernel chooses how many to make before each pass."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from monolane.jobs import MAX_DRAFTS, Job
from monolane.kernel import abi
from monolane.kernel.cards import CARDS
from monolane.kernel.plan import Plan
from monolane.models.model import Stage

# Only ratios of times matter here, so every card is taken to be an H200. The constants are fitted to that card's times
# for one to seven drafts, as `monolane bench --acceptance A --draft-tokens N` gives them.
_BYTES_PER_US = 0.92 * CARDS["h200"].bandwidth_bytes_per_s / 1e6
_PHASE_US = 1.2  # what a phase's exchange adds to the time of the stream
_ROUTED_US = 3.0  # more for one that the stream cannot run ahead of
_WIDE_US = 0.6  # more in a wide pass, and then for each thousand values of the residual:
_WIDE_US_PER_1000 = 0.2
_COLUMN_US_PER_1000 = 0.06  # for each of its tokens
_RECURRENCE_US = 1.0  # for each draft, since they go through a recurrent state one by one
_DRAFTED_PAGES = 1.6  # the time of attention with drafts, over that of reading its pages at 16 bits
_MASK_US = 300.0  # an accepted draft waits so long for the host to send the grammar's next mask

_MARGIN = 1.05  # drafts must promise this much more than none, which covers the error of these estimates
_PROBE_SHARE = 0.01  # of the time, goes to a draft now and then while drafts do not pay, to see if that has changed


@dataclass(frozen=True)
class DraftPolicy:
    most: int = MAX_DRAFTS
    lookups: bool = True


class _Work:
    """What one program's pass has to do for a token at this position."""

    def __init__(self, plan: Plan, stages: Sequence[tuple[Stage, int]], position: int) -> None:
        self._hidden = plan.model.head.hidden
        self._phases = self._routed = self._recurrent = self._paged_values = 0
        self._bytes = dict.fromkeys(("shared", "per token", "pages", "state"), 0)
        for stage, count in stages:
            memory, copies = stage.block.memory(), count * plan.local_shards
            for phase in stage.phases(position):
                self._phases += count
                self._routed += count * phase.routed
                self._recurrent += count * phase.recurrent
                weight_bytes = sum(stage.read_bytes(role, plan.dtype) for role in phase.reads)
                memory_bytes = phase.memory_values * memory.stored_as(plan.dtype).itemsize if memory else 0
                self._bytes["per token" if phase.per_token else "shared"] += copies * weight_bytes
                self._bytes["state" if phase.recurrent else "pages"] += copies * memory_bytes
                self._paged_values += 0 if phase.recurrent else copies * phase.memory_values

    def pass_us(self, jobs: int, drafts: int) -> float:
        tokens, sizes = jobs * (1 + drafts), self._bytes
        wide_us = _WIDE_US + self._hidden / 1000 * (_WIDE_US_PER_1000 + tokens * _COLUMN_US_PER_1000)
        waits_us = self._phases * (_PHASE_US + (tokens > 1) * wide_us) + self._routed * _ROUTED_US
        # With drafts, attention is bound by its arithmetic, of which an FP8 cache saves nothing.
        memory_bytes = sizes["state"] + (2 * self._paged_values * _DRAFTED_PAGES if drafts else sizes["pages"])
        size_bytes = sizes["shared"] + tokens * sizes["per token"] + jobs * memory_bytes
        return waits_us + self._recurrent * drafts * _RECURRENCE_US + size_bytes / _BYTES_PER_US


class DraftCosts:
    """For one launch."""

    def __init__(self, plan: Plan, jobs: Sequence[Job], most: int) -> None:
        drafter = plan.model.drafter
        self.most = min(most, drafter.most_drafts or most) if drafter else 0
        self._rounds_us: list[float] = []  # by the number of drafts
        if not (drafter and self.most):
            return
        count, position = len(jobs), sum(len(job.tokens) for job in jobs) // len(jobs)
        verifying, drafting = (_Work(plan, stages, position) for stages in plan.distinct_stages)
        self._rounds_us.append(verifying.pass_us(count, 0))
        for drafts in range(1, self.most + 1):
            own_us = drafts * drafting.pass_us(count, 0) if drafter.autoregressive else drafting.pass_us(count, drafts)
            self._rounds_us.append(own_us + verifying.pass_us(count, drafts))

    def relative(self) -> list[float]:
        """For each number of drafts that all jobs get: the time to make and verify them, in passes without any."""
        return [1.0, *(_MARGIN * round_us / self._rounds_us[0] for round_us in self._rounds_us[1:])]

    def worth(self, job: Job) -> float:
        """The share of a pass that an accepted draft saves."""
        if not (job.speculate and self.most):
            return 0.0
        return max(1 - _MASK_US / self._rounds_us[0], _PROBE_SHARE) if job.masked else 1.0

    def describe(self, lookups: int, token_ids: int | None) -> abi.Drafts:
        costs = self.relative()
        interval = math.ceil((costs[1] - 1) / _PROBE_SHARE) if self.most else 1
        return abi.Drafts(token_ids, lookups, self.most, interval, tuple(costs))
