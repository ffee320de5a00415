"""Delayed Tensor Parallelism: shards that keep residuals of their own, and hear from each other some layers late."""

import math
from dataclasses import dataclass

from monolane.blocks.ends import Merge
from monolane.blocks.residual import ShardSum


@dataclass(frozen=True, kw_only=True)
class Lanes:
    count: int
    delay: int  # in layers; 0 is ordinary tensor parallelism
    exchanges: tuple[bool, ...]  # for each block of a layer, whether its outputs reach the other lanes
    early: bool  # the layers that nothing delayed can reach yet sum over the lanes at once
    own_gains: bool  # each lane has its own gains in every norm
    merge: Merge | None

    def shard_sum(self, block: int, blocks: int) -> ShardSum:
        """For the block with this number, out of all the layers' `blocks`."""
        delay, exchanged = self.delay * len(self.exchanges), self.exchanges[block % len(self.exchanges)]
        kept = exchanged and 0 < delay < blocks - block
        if (block < delay and self.early) or (exchanged and not delay):
            return ShardSum(now=True, kept=kept)
        if block < delay or not exchanged:
            return ShardSum(own=math.sqrt(self.count), kept=kept)  # as large as a sum of independent lanes
        return ShardSum(delay=delay, kept=kept)
