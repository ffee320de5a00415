"""How fast each SM may ask for bytes. It changes no result."""

from collections.abc import Sequence

import numpy as np

from monolane.kernel.plan import Plan

# A layer that streams for long wants all that memory can give. In a short one most of the time goes to exchanges, which
# take several times as long behind a saturated stream, so a little slack pays.
_LAYER_US = (18, 28)  # at the datasheet's bandwidth
_SHARES = (0.875, 0.975)  # of that bandwidth


def pace_ns_per_mb(plan: Plan, bandwidth_bytes_per_s: float | None, positions: Sequence[int]) -> int:
    """For a launch whose jobs stand at these positions. 0 is no limit, for a card whose bandwidth is unknown."""
    if not bandwidth_bytes_per_s:
        return 0
    model = plan.model
    pass_bytes = plan.local_shards * model.bytes_per_token(plan.dtype, sum(positions))
    layers = (len(model.stages) - 2) / 2
    share = float(np.interp(pass_bytes / layers / bandwidth_bytes_per_s * 1e6, _LAYER_US, _SHARES))
    return round(1e9 * (1 << 20) * plan.blocks / (share * bandwidth_bytes_per_s))
