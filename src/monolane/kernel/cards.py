"""Cards by their datasheets: the bandwidth that MBU is a share of, and that estimates start from."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Card:
    name: str
    bandwidth_bytes_per_s: float
    free_bytes: int | None  # what a process can allocate on an idle card, rounded down; None if nobody said
    device_names: tuple[str, ...] = ()  # as the driver gives them
    announced: bool = False  # the figures are the maker's plans


CARDS = {
    "h100": Card("H100", 3.35e12, 78 << 30, ("NVIDIA H100 80GB HBM3",)),  # the SXM card
    "h200": Card("H200", 4.8e12, 139 << 30, ("NVIDIA H200", "NVIDIA H200 NVL")),
    "b200": Card("B200", 8e12, 177 << 30, ("NVIDIA B200",)),
    "mi300x": Card("MI300X", 5.3e12, 191 << 30, ("AMD Instinct MI300X",)),
    "rubin": Card("Rubin", 22e12, 288 * 10**9, announced=True),
    "mi450": Card("MI450", 19.6e12, 432 * 10**9, announced=True),
}

# NVIDIA's other cards, and their MIG slices, tell the memory clock and bus width that their datasheets multiply.
_UNTOLD_BYTES_PER_S = {"NVIDIA GB10": 273e9, "AMD Instinct MI300A": 5.3e12, "AMD Instinct MI325X": 6e12}
_WHOLE_AMD_CUS = (228, 304)  # a partition has fewer, but keeps the whole card's name


def datasheet_bandwidth(device: torch.device) -> float | None:
    """In bytes a second. None for a CPU, and for a card that does not tell."""
    if device.type != "cuda":
        return None
    card = torch.cuda.get_device_properties(device)
    # The datasheet's rounded figure is what everyone quotes.
    known = {name: each.bandwidth_bytes_per_s for each in CARDS.values() for name in each.device_names}
    bandwidth = (known | _UNTOLD_BYTES_PER_S).get(card.name.removesuffix(" VF"))  # as a virtual machine sees it
    if torch.version.hip:  # its memory clock stands for another number of transfers with each kind of memory
        return bandwidth if card.multi_processor_count in _WHOLE_AMD_CUS else None
    clock_khz, bus_bits = getattr(card, "memory_clock_rate", 0), getattr(card, "memory_bus_width", 0)
    return bandwidth or 2 * clock_khz * 1e3 * bus_bits / 8 or None  # two transfers a cycle
