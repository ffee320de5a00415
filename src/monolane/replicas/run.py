"""`monolane serve` with replicas, from its start to its end. Serve keeps them alive in between."""

import logging
import re
import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from monolane.errors import MonolaneError, one_line
from monolane.replicas.cluster import connected
from monolane.replicas.options import ReplicaOptions
from monolane.server.logs import logs_to_stderr
from monolane.server.options import ServerOptions
from monolane.server.run import listen, url_of

if TYPE_CHECKING:
    from monolane.llm.pipeline import Pipeline

log = logging.getLogger(__name__)

APPLICATION_NAME = "monolane"


def serve(open_pipeline: Callable[[], "Pipeline"], options: ServerOptions, replicas: ReplicaOptions) -> None:
    """Serves until SIGTERM or Ctrl-C, on the main thread. `open_pipeline` is pickled, and runs in each replica."""
    if replicas.ray_address is None or options.port == 0:
        # Serve's proxy would silently share a port with another of its kind, and cannot report one that it chose.
        with listen(options) as listener:
            host, port = listener.getsockname()[:2]
        options = replace(options, host=host, port=port)
    with (
        logs_to_stderr(options),
        suppress(KeyboardInterrupt, SystemExit),  # while Ray starts, it turns SIGTERM into the second
        connected(replicas, plain_logs=options.log_format == "json"),
        ExitStack() as undo,
    ):
        # Ray's own handler prints a stack trace, and aborts the process three seconds later.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        _deploy(open_pipeline, options, fit_to_cluster(replicas), undo)
        url = url_of(options.host, options.port)
        count = f"{replicas.count} replicas" if replicas.count > 1 else "one replica"
        log.info("Serving with %s at %s", count, url, extra={"fields": {"url": url}})
        while True:
            signal.pause()


def fit_to_cluster(replicas: ReplicaOptions) -> ReplicaOptions:
    """Serve waits for a replica's GPUs for ever, which is right only where more nodes may come."""
    import ray

    found, needed = int(ray.cluster_resources().get("GPU", 0)), replicas.count * replicas.gpus
    if found >= needed:
        return replicas
    if not found:
        log.warning("Ray has no GPU, so the replicas run on the CPU")
        return replace(replicas, gpus=0)
    shortage = f"{replicas.count} replicas need {needed} GPUs, but Ray has {found}"
    if replicas.ray_address is None:
        raise MonolaneError(shortage)
    log.warning("%s; the rest wait for more nodes", shortage)
    return replicas


def _deploy(
    open_pipeline: Callable[[], "Pipeline"], options: ServerOptions, replicas: ReplicaOptions, undo: ExitStack
) -> None:
    """Returns once every replica has loaded the model. `undo` gets what drains and removes them."""
    from ray import serve

    from monolane.replicas.application import QUIET, application

    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    serve.start(http_options={"host": options.host, "port": options.port}, logging_config=QUIET)
    if APPLICATION_NAME in serve.status().applications:
        raise MonolaneError(f"the Ray cluster already has an application named {APPLICATION_NAME}")
    undo.callback(serve.delete, APPLICATION_NAME)
    try:
        ingress = serve.run(application(open_pipeline, options, replicas), name=APPLICATION_NAME)
    except RuntimeError as error:
        status = serve.status().applications.get(APPLICATION_NAME)
        reports = [deployment.message for deployment in status.deployments.values()] if status else []
        raise MonolaneError(_cause("\n".join([str(error), *reports]))) from None
    undo.callback(lambda: ingress.drain.remote().result())


def _cause(report: str) -> str:
    """Serve reports a failed start as the text of a traceback. An error of ours in it says all that is needed."""
    ours = re.findall(r"^monolane\.[\w.]+Error: (.*)", report, re.MULTILINE)
    return ours[-1] if ours else f"a replica could not start: {one_line(report.strip().splitlines()[-1])}"
