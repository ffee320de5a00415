"""One model on one kind of card: its bytes, whether it fits, and its speed."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Literal

from monolane.errors import MonolaneError
from monolane.estimate.described import Described
from monolane.estimate.opening import Workload
from monolane.estimate.timing import ALL_REDUCE_US, FITTED_CARD, token_us
from monolane.kernel.cards import Card

JOB_TOKENS = 50_000


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """A line of `--json`. The speeds are given even if the model does not fit."""

    model: str
    gpu: str
    gpus: int
    bandwidth_bytes_per_s: float  # of each GPU
    context: int
    weight_bytes_per_token: int  # as stored
    bytes_per_token: int  # as the engine reads them, cache and state included
    memory_bytes: int | None  # on each GPU; None if the GPUs cannot share the model
    fits: bool | None  # None if the card's memory is not known
    max_context: int | None  # 0 if nothing fits; None if the memory or the model's cache is not known
    table_bytes: int  # of a lookup table that may stay in host memory, and that `memory_bytes` leaves out
    table_memory: Literal["gpu", "host"] | None  # None if there is none, or the card's memory is not known
    ceiling_tokens_per_s: float
    expected_tokens_per_s: float | None  # None if the GPUs cannot share the model, unless an MBU was given
    mbu: float | None
    job_s: float | None
    runnable: bool
    projection: bool
    notes: tuple[str, ...]


def forecast(workload: Workload, card: Card, context: int = 0, mbu: float | None = None) -> Estimate:
    """`mbu` is a flat share of the datasheet's bandwidth, in place of the fitted costs."""
    size_bytes = workload.bytes_per_token(context)
    ceiling = workload.gpus * card.bandwidth_bytes_per_s / size_bytes
    notes = [workload.caveat] if workload.caveat else []
    memory_bytes = fitted = None
    try:
        memory_bytes = workload.memory_bytes(context)
        fitted = 1e6 / token_us(workload.phases(context), card.bandwidth_bytes_per_s)
    except MonolaneError as error:  # an answer, like too little memory, which must not hide the other models'
        notes.append(str(error))
    too_long = workload.max_positions is not None and context > workload.max_positions
    if too_long:
        notes.append(f"its own context is {workload.max_positions:,} tokens")

    fits: bool | None
    if memory_bytes is None:
        fits, max_context = False, 0
    elif card.free_bytes is None:
        fits, max_context = False if too_long else None, None
    else:
        fits, max_context = memory_bytes <= card.free_bytes and not too_long, _max_context(workload, card.free_bytes)
    table_bytes, table_memory = _table(workload, card.free_bytes if memory_bytes else None)
    if table_bytes:
        place = {"gpu": "goes on the GPU too", "host": "stays in host memory", None: "may stay in host memory"}
        notes.append(f"its lookup table of {table_bytes / 1e9:,.1f} GB {place[table_memory]}")
    on_hardware = hardware_notes(card, workload.gpus, mbu)
    expected = fitted if mbu is None else mbu * ceiling
    return Estimate(
        model=workload.name,
        gpu=card.name,
        gpus=workload.gpus,
        bandwidth_bytes_per_s=card.bandwidth_bytes_per_s,
        context=context,
        weight_bytes_per_token=workload.weight_bytes_per_token,
        bytes_per_token=size_bytes,
        memory_bytes=memory_bytes,
        fits=fits,
        max_context=max_context,
        table_bytes=table_bytes,
        table_memory=table_memory,
        ceiling_tokens_per_s=ceiling,
        expected_tokens_per_s=expected,
        mbu=mbu or (expected and expected / ceiling),
        job_s=expected and JOB_TOKENS / expected,
        runnable=workload.runnable,
        projection=bool(workload.caveat or on_hardware),
        notes=(*on_hardware, *notes),
    )


def hardware_notes(card: Card, gpus: int, mbu: float | None) -> list[str]:
    """Why every speed on this hardware is a projection, if it is."""
    notes = []
    if card.bandwidth_bytes_per_s != FITTED_CARD.bandwidth_bytes_per_s or card.name != FITTED_CARD.name:
        announced = ", and this card's figures are only announced" if card.announced else ""
        notes.append(f"the costs are fitted to the {FITTED_CARD.name} alone{announced}")
    if gpus > 1:
        assumed = f", and {ALL_REDUCE_US:g} microseconds for an all-reduce is an assumption" if mbu is None else ""
        notes.append(f"we have never measured several GPUs{assumed}")
    return notes


def _table(workload: Workload, free_bytes: int | None) -> tuple[int, Literal["gpu", "host"] | None]:
    if not isinstance(workload, Described) or not workload.table_bytes:
        return 0, None
    return workload.table_bytes, None if free_bytes is None else "gpu" if workload.holds_table(free_bytes) else "host"


def _max_context(workload: Workload, free_bytes: int) -> int | None:
    if workload.max_positions is None:
        return None
    most = min(workload.max_positions, free_bytes)  # a config may claim more than a range can count
    return bisect_right(range(1, most + 1), free_bytes, key=workload.memory_bytes)
