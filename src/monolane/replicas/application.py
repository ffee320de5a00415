"""The Serve application: an ingress in front of the replicas."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from ray import serve
from ray.serve.config import RequestRouterConfig

from monolane.replicas.ingress import Ingress
from monolane.replicas.options import ReplicaOptions
from monolane.replicas.replica import Replica
from monolane.replicas.router import ConversationRouter
from monolane.server.options import ServerOptions

if TYPE_CHECKING:
    from monolane.llm.pipeline import Pipeline

# Serve's default is 5. This is above a replica's own queue, so that a full one answers 429 as a lone server does.
_MAX_REQUESTS = 1024
_MAX_INGRESS_REQUESTS = 16_384  # not by the number of replicas, which Serve's config may change
_GRACE_S = 2  # for a replica to close its pipeline, and then for the ingress to send its last error events

# The server logs each request itself.
QUIET = {"log_level": "WARNING", "enable_access_log": False}


def application(
    open_pipeline: Callable[[], "Pipeline"], options: ServerOptions, replicas: ReplicaOptions
) -> serve.Application:
    """Each replica calls `open_pipeline` for itself. Serve's config can override what is set here."""
    model = serve.deployment(
        Replica,
        num_replicas=replicas.count,
        ray_actor_options={"num_cpus": 1, "num_gpus": replicas.gpus},
        max_ongoing_requests=_MAX_REQUESTS,
        request_router_config=RequestRouterConfig(request_router_class=ConversationRouter),  # type: ignore[arg-type]
        max_constructor_retry_count=1,  # a model that cannot be loaded at the start will not load at a second try
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=options.shutdown_timeout_s + _GRACE_S,
        logging_config=QUIET,
    )
    ingress = serve.deployment(
        serve.ingress()(Ingress),
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=_MAX_INGRESS_REQUESTS,
        max_queued_requests=_MAX_REQUESTS,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=options.shutdown_timeout_s + 2 * _GRACE_S,
        logging_config=QUIET,
    )
    app: serve.Application = ingress.bind(model.bind(open_pipeline, options), options)
    return app
