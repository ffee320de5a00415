"""What an estimate asks of a model, whether the engine runs it or not."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Protocol

from monolane.estimate.timing import SizedPhase


class Workload(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def gpus(self) -> int:
        """How many share it. If they cannot, `phases` and `memory_bytes` raise a `MonolaneError`."""

    @property
    def runnable(self) -> bool:
        """Whether the other commands take it."""

    @property
    def caveat(self) -> str | None:
        """Why its speed is a projection even on the card that the costs are fitted to."""

    @property
    def max_positions(self) -> int | None:
        """None if nothing is known of its attention."""

    @property
    def weight_bytes_per_token(self) -> int:
        """As stored in the checkpoint."""

    def bytes_per_token(self, position: int) -> int:
        """The whole model's weights as the engine holds them, its cache, and its state both ways."""

    def phases(self, position: int) -> Sequence[SizedPhase]:
        """Those of one token on each GPU."""

    def memory_bytes(self, context: int) -> int:
        """What each GPU needs at the least to run with this `max_model_len`."""


def short_name(name: str) -> str:
    """For a table or a picture: a path's last telling piece."""
    path = PurePath(name)
    return (path.parent if path.name == "config.json" else path).name.removesuffix(".json") or name
