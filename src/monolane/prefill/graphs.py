"""CUDA graphs of the forward. A short batch would otherwise wait for the host, which launches hundreds of kernels."""

import gc
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from monolane.blocks.block import Batch
from monolane.blocks.rope import Rope
from monolane.jobs import Chunk
from monolane.prefill.batches import BatchShape


class Graphs:
    """One function, captured for several shapes of batch. Its work must end in memory that outlives the call."""

    def __init__(
        self,
        forward: Callable[[Batch], object],
        shapes: Sequence[BatchShape],
        rope_tables: Mapping[Rope, Tensor],
        max_positions: int,
        device: torch.device,
        pool: Any,
    ) -> None:
        """`shapes` run from the smallest to the largest. Graphs with the same `pool` share their scratch memory."""
        # All zeros are a batch with no chunks, whose tokens would be stored in page 0.
        self._packed = torch.zeros(
            max(each.most_integers(max_positions) for each in shapes), dtype=torch.int32, device=device
        )
        self._graphs: list[tuple[BatchShape, torch.cuda.CUDAGraph]] = []
        forward(shapes[-1].view(self._packed, rope_tables))  # Triton may have more to compile
        gc.collect()  # freeing an earlier model's graphs or modules in the middle of a capture would spoil it
        torch.cuda.empty_cache()  # a capture can neither use PyTorch's spare memory nor free it
        stream = torch.cuda.Stream(device)
        for shape in reversed(shapes):  # the smaller ones then fit into the memory that the largest has taken
            batch, graph = shape.view(self._packed, rope_tables), torch.cuda.CUDAGraph()
            with torch.cuda.stream(stream):
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    forward(batch)
                finally:
                    graph.capture_end()
            graph.replay()  # the first replay uploads it
            self._graphs.insert(0, (shape, graph))

    def replay(self, chunks: Sequence[Chunk], tokens: Tensor | None = None) -> bool:
        """Whether a graph had room for them, and has run. `tokens` take the place of the chunks' own."""
        for shape, graph in self._graphs:
            if shape.holds(chunks):
                packed = shape.pack(chunks).pin_memory()
                self._packed[: len(packed)].copy_(packed, non_blocking=True)
                if tokens is not None:
                    self._packed[: len(tokens)] = tokens
                graph.replay()
                return True
        return False
