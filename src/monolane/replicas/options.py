"""How many replicas there are, and where they run."""

from dataclasses import dataclass

from monolane.errors import MonolaneError


@dataclass(frozen=True, kw_only=True)
class ReplicaOptions:
    count: int = 1
    gpus: int = 1  # for each replica; taken as 0 if Ray has none at all
    ray_address: str | None = None  # of a cluster to join; without one, a local Ray is started

    def __post_init__(self) -> None:
        if self.count < 1:
            raise MonolaneError(f"the number of replicas must be at least 1, not {self.count}")
        if self.ray_address is not None and not self.ray_address.strip():
            raise MonolaneError("the Ray address is empty")
