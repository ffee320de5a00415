"""Rotary position embedding. Its variants differ only in their frequencies, which `models` works out."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians per position, for each pair of dimensions
    magnitude: float = 1.0  # YaRN scales both cosine and sine, except where a frequency of zero leaves a pair alone

    def table_bytes(self, positions: int) -> int:
        return positions * 2 * len(self.frequencies) * torch.float32.itemsize

    def table(self, positions: int, device: torch.device) -> Tensor:
        """FP32 [positions, 2, head_dim / 2]: cosines, then sines. Prefill and the kernel read this same table."""
        frequencies = torch.tensor(self.frequencies, dtype=torch.float32, device=device)
        angles = torch.outer(torch.arange(positions, dtype=torch.float32, device=device), frequencies)
        magnitudes = torch.full_like(frequencies, self.magnitude).masked_fill_(frequencies == 0, 1.0)
        return torch.stack((angles.cos(), angles.sin()), dim=1).mul_(magnitudes)


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    """Turns `x` of [tokens, heads, head_dim] by the tokens' rows of the table, in FP32, and rounds once.

    The partner of dimension i is i + head_dim / 2.
    """
    cos, sin = turns[:, None].unbind(2)
    low, high = x.chunk(2, dim=-1)
    turned = torch.empty_like(x, memory_format=torch.contiguous_format)
    turned_low, turned_high = turned.chunk(2, dim=-1)
    torch.addcmul(low * cos, high, sin, value=-1, out=turned_low)
    torch.addcmul(high * cos, low, sin, out=turned_high)
    return turned


def rotate_tail(x: Tensor, turns: Tensor) -> Tensor:
    """The same for as many of the last dimensions as the table covers, where 2i has 2i + 1 for its partner."""
    plain, tail = x.split((x.shape[2] - 2 * turns.shape[2], 2 * turns.shape[2]), dim=2)
    halves = tail.unflatten(2, (-1, 2)).mT.flatten(2)
    return torch.cat((plain, rotate(halves, turns).unflatten(2, (2, -1)).mT.flatten(2)), dim=2)
