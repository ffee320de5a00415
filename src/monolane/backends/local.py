"""What both backends share: the PyTorch forward on this process's shards, which does their prefill."""

from collections.abc import Sequence

import torch

from monolane.jobs import PageTables, Slots, Token
from monolane.memory.sizes import Capacity
from monolane.models.model import Model
from monolane.peers import Peers
from monolane.prefill.network import Network
from monolane.weights.parameters import Weights


class LocalBackend:
    device: torch.device
    dtype: torch.dtype

    def _ready(self, model: Model, weights: Sequence[Sequence[Weights]], capacity: Capacity, peers: Peers) -> None:
        pools = model.cache_sizes(self.dtype, processes=peers.count).allocate(capacity, self.device)
        self.network = Network(model, weights, pools, capacity.max_positions, peers)
        self.network.warm()

    def prefill(self, tokens: Sequence[int], start: int, pages: PageTables, slots: Slots | None = None) -> None:
        self.network.prefill(tokens, start, pages, slots)

    def score(
        self, tokens: Sequence[int], start: int, pages: PageTables, top: int, slots: Slots | None = None
    ) -> list[Token]:
        return self.network.score(tokens, start, pages, top, slots)

    def copy_state(self, source_slot: int, target_slot: int) -> None:
        self.network.copy_state(source_slot, target_slot)
