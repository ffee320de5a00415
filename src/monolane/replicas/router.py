"""Our policy for Serve's request router, which runs in the ingress's process and does the queueing and sending."""

import math
import time
from dataclasses import dataclass
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from monolane.replicas.affinity import Affinity

_ACCEPT_S = 5.0  # Serve does not tell us of a request that is cancelled before a replica accepts it


@dataclass(frozen=True)
class _Placement:
    replica: ReplicaID
    until_s: float = math.inf


class ConversationRouter(RequestRouter):
    """It counts the requests in flight itself, since Serve's own counts lapse during a long answer."""

    # Serve passes over a replica that is slow to report its queue. Its default of 0.1 s would move conversations away
    # from a replica that is merely tokenising.
    queue_len_response_deadline_s = 1.0

    def initialize_state(self, **kwargs: Any) -> None:
        self._affinity = Affinity[ReplicaID]()
        self._placements: dict[str, _Placement] = {}  # by Serve's id of the request

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True  # if all are full, or Serve would ask again at once
        replicas = {replica.replica_id: replica for replica in candidate_replicas}
        now_s = time.monotonic()
        self._placements = {key: placed for key, placed in self._placements.items() if placed.until_s > now_s}
        loads = dict.fromkeys(replicas, 0)
        for placed in self._placements.values():
            if placed.replica in loads:
                loads[placed.replica] += 1
        ranking = self._affinity.rank(pending_request.kwargs.get("prints", ()), loads)
        # It counts from now, so that a burst of requests does not all find the same replica the least busy.
        self._placements[pending_request.metadata.internal_request_id] = _Placement(ranking[0], now_s + _ACCEPT_S)
        return [[replicas[replica]] for replica in ranking]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        self._affinity.remember(pending_request.kwargs.get("prints", ()), replica_id)
        key = pending_request.metadata.internal_request_id
        if key in self._placements:  # a short request may have completed already
            self._placements[key] = _Placement(replica_id)

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._placements.pop(internal_request_id, None)
