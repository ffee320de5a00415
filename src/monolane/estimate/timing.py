"""The time of one token: the stream's, and what its ring cannot hide of each phase's wait and work."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from monolane.kernel.cards import CARDS

Arithmetic = Literal["plain", "fp8", "int8", "int4", "mxfp4", "nvfp4"]

FITTED_CARD = CARDS["h200"]
ALL_REDUCE_US = 3.0  # assumed, not fitted: the bound that Kog gives for its own between eight GPUs
WINDOW_COLUMNS = 4096  # of a product's input, which a Hopper's SM holds in registers at a time
_RING_BYTES = 132 * 200_000  # of all the fitted card's SMs together
_PER_US = 1e6  # bytes in a microsecond at 1 TB/s


@dataclass(frozen=True)
class SizedPhase:
    """A block's `Phase` in bytes, as one GPU runs it."""

    size_bytes: Mapping[Arithmetic, float] = field(default_factory=dict)  # of weights, cache or state
    routed: bool = False  # its addresses depend on its input, so nothing of it is in the ring when it starts
    recurrent: bool = False  # it runs on one SM for each head, while all others wait
    windows: float = 1  # an input too long for the registers is fetched in so many parts, with work between
    reduced: bool = False  # its input is an all-reduce between GPUs


@dataclass(frozen=True, kw_only=True)
class Costs:
    stream_share: float  # of the datasheet's bandwidth
    phase_us: float  # from the end of one phase until the next has its input
    recurrence_us: float  # in its place, for a step of DeltaNet
    window_us: float  # for each part of its input after the first
    # How fast the SMs together work through what is in the ring.
    plain_tb_per_s: float
    fp8_tb_per_s: float
    int4_tb_per_s: float
    mxfp4_tb_per_s: float


# From benchmarks/fit_estimate.py.
FITTED = Costs(
    stream_share=0.908,
    phase_us=1.25,
    recurrence_us=5.5,
    window_us=1.21,
    plain_tb_per_s=5.66,
    fp8_tb_per_s=5.02,
    int4_tb_per_s=5.03,
    mxfp4_tb_per_s=3.52,
)


def token_us(phases: Iterable[SizedPhase], bandwidth_bytes_per_s: float, costs: Costs = FITTED) -> float:
    """Follows the ring through the phases: it fills while the SMs wait, and drains while they work.

    Latencies are the fitted card's on every card. A faster card is taken to have more SMs in proportion to its
    bandwidth, and a slower one to have as many, as an H100 has.
    """
    sms = max(1.0, bandwidth_bytes_per_s / FITTED_CARD.bandwidth_bytes_per_s)
    ring_bytes, stream_bytes_per_us = _RING_BYTES * sms, costs.stream_share * bandwidth_bytes_per_s / 1e6
    rates = {
        "plain": costs.plain_tb_per_s,
        "fp8": costs.fp8_tb_per_s,
        "int4": costs.int4_tb_per_s,
        "mxfp4": costs.mxfp4_tb_per_s,
        "int8": costs.fp8_tb_per_s,  # these two are not fitted: each takes the rate of the format that is most like it
        "nvfp4": costs.mxfp4_tb_per_s,
    }
    total_us = ahead_bytes = 0.0
    for phase in phases:
        wait_us = (costs.recurrence_us if phase.recurrent else costs.phase_us) + phase.reduced * ALL_REDUCE_US
        ahead_bytes = 0.0 if phase.routed else min(ring_bytes, ahead_bytes + wait_us * stream_bytes_per_us)
        missing_bytes = sum(phase.size_bytes.values()) - ahead_bytes
        work_us = sum(size / (rates[kind] * sms * _PER_US) for kind, size in phase.size_bytes.items())
        work_us += (phase.windows - 1) * costs.window_us
        work_us = max(work_us, missing_bytes / stream_bytes_per_us)
        ahead_bytes = min(ring_bytes, work_us * stream_bytes_per_us - missing_bytes)
        total_us += wait_us + work_us
    return total_us
