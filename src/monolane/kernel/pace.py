"""How fast each SM may ask for bytes. It changes no result."""

from collections.abc import Sequence

import numpy as np

from monolane.jobs import Job
from monolane.kernel import abi
from monolane.kernel.plan import Plan

# A block that streams for long wants all that memory can give. In a short one most of the time goes to exchanges, which
# take several times as long behind a saturated stream, so a little slack pays. benchmarks/pace.py sweeps it.
_BLOCK_US = (4.5, 8, 11.5)  # without what is urgent, at the datasheet's bandwidth
_SHARES = (0.8, 0.875, 0.975)  # of that bandwidth
_DRAFTED_SHARE = 0.92  # at most, in a pass with a learned drafter's drafts, whose exchanges are larger
_DRIFT = 1.04  # of the right pace during one launch; another launch costs about a millisecond


def pace_launch(plan: Plan, bandwidth_bytes_per_s: float | None, jobs: Sequence[Job]) -> tuple[abi.Pace, int]:
    """A launch has one pace, while its contexts grow. Returns it, and for how many tokens of each job it is right."""

    def after(tokens: int) -> abi.Pace:
        return choose_pace(plan, bandwidth_bytes_per_s, [len(job.tokens) + tokens for job in jobs])

    first, tokens = after(0), min(job.max_tokens for job in jobs)
    while first.ns_per_mb > _DRIFT * after(tokens).ns_per_mb:
        tokens //= 2
    return after(tokens // 2), tokens


def choose_pace(plan: Plan, bandwidth_bytes_per_s: float | None, positions: Sequence[int]) -> abi.Pace:
    """For a launch whose jobs stand at these positions. Plain loads, and a card of unknown bandwidth, have no limit."""
    if not bandwidth_bytes_per_s or not plan.target.bulk_copies:
        return abi.Pace()
    block_bytes = plan.local_shards * plan.paced_bytes(positions) / len(plan.model.stages[1:-1])
    share = share_for(block_bytes / bandwidth_bytes_per_s * 1e6)
    ns_per_mb = 1e9 * (1 << 20) * plan.grid / bandwidth_bytes_per_s
    return abi.Pace(*(round(ns_per_mb / each) for each in (share, _SHARES[-1], min(share, _DRAFTED_SHARE))))


def share_for(block_us: float) -> float:
    """Of the datasheet's bandwidth, for blocks that take so long to stream on average."""
    return float(np.interp(block_us, _BLOCK_US, _SHARES))
