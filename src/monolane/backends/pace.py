"""How fast each SM may ask for bytes. It changes no result."""

from collections.abc import Sequence

import numpy as np

from monolane.backends.protocol import Job
from monolane.kernel import abi
from monolane.kernel.plan import Plan

# A layer that streams for long wants all that memory can give. In a short one most of the time goes to exchanges, which
# take several times as long behind a saturated stream, so a little slack pays.
_LAYER_US = (9, 16, 23)  # without what is urgent, at the datasheet's bandwidth
_SHARES = (0.8, 0.875, 0.975)  # of that bandwidth
_LONG_ANSWER_TOKENS = 32_768  # most answers with no limit of their own end well before the context does


def middle_position(job: Job) -> int:
    """A launch has one pace, while its contexts grow. Too fast a pace costs less than too slow a one."""
    return len(job.tokens) + min(job.max_tokens, _LONG_ANSWER_TOKENS) // 2


def choose_pace(plan: Plan, bandwidth_bytes_per_s: float | None, positions: Sequence[int]) -> abi.Pace:
    """For a launch whose jobs stand at these positions. A card of unknown bandwidth has no limit."""
    if not bandwidth_bytes_per_s:
        return abi.Pace()
    layers = (len(plan.model.stages) - 2) / 2
    layer_bytes = plan.local_shards * plan.paced_bytes(positions) / layers
    share = float(np.interp(layer_bytes / bandwidth_bytes_per_s * 1e6, _LAYER_US, _SHARES))
    ns_per_mb = 1e9 * (1 << 20) * plan.blocks / bandwidth_bytes_per_s
    return abi.Pace(ns_per_mb=round(ns_per_mb / share), urgent_ns_per_mb=round(ns_per_mb / _SHARES[-1]))
