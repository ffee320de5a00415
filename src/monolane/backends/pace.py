"""How fast each SM may ask for bytes. It changes no result."""

from collections.abc import Sequence

import numpy as np

from monolane.kernel import abi
from monolane.kernel.plan import Plan

# A layer that streams for long wants all that memory can give. In a short one most of the time goes to exchanges, which
# take several times as long behind a saturated stream, so a little slack pays.
_LAYER_US = (18, 28)  # at the datasheet's bandwidth
_SHARES = (0.875, 0.975)  # of that bandwidth
_URGENT_SHARE = 0.975  # for the head, and for experts that have just been chosen


def choose_pace(plan: Plan, bandwidth_bytes_per_s: float | None, positions: Sequence[int]) -> abi.Pace:
    """For a launch whose jobs stand at these positions. A card of unknown bandwidth has no limit."""
    if not bandwidth_bytes_per_s:
        return abi.Pace()
    pass_bytes = plan.local_shards * plan.model.bytes_per_token(plan.dtype, sum(positions))
    layers = (len(plan.model.stages) - 2) / 2
    share = float(np.interp(pass_bytes / layers / bandwidth_bytes_per_s * 1e6, _LAYER_US, _SHARES))
    ns_per_mb = 1e9 * (1 << 20) * plan.blocks / bandwidth_bytes_per_s
    return abi.Pace(ns_per_mb=round(ns_per_mb / share), urgent_ns_per_mb=round(ns_per_mb / _URGENT_SHARE))
