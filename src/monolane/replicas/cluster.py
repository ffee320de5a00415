"""Starting or joining a Ray cluster, without Ray's calls to the outside.

Ray has no option for two of the things that we need, so they are patched here, and nowhere else. Both patches fail with
an `AttributeError` if Ray's insides move, and tests/replicas checks the sockets of a running cluster.
"""

import importlib.util
import ipaddress
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch
from urllib.parse import urlsplit

from monolane.errors import MonolaneError, one_line
from monolane.replicas.options import ReplicaOptions

_OBJECT_STORE_BYTES = 1 << 30  # it holds only requests in flight; Ray's default is 30% of the memory


@contextmanager
def connected(replicas: ReplicaOptions, *, plain_logs: bool) -> Iterator[None]:
    """Call it before Ray is imported, since Ray reads its environment then. A local cluster ends with the block."""
    if importlib.util.find_spec("ray") is None:
        raise MonolaneError("replicas need Ray Serve: pip install 'monolane[ray]'")
    address = replicas.ray_address
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # or it would fold the lines of similar requests into one
    if plain_logs:
        os.environ.setdefault("RAY_DISABLE_WORKER_LOG_PREFIX", "1")
    if address is None or _is_loopback(urlsplit(address if "//" in address else f"//{address}").hostname or ""):
        # Despite its name this holds on Linux too. Without it, Ray swaps a loopback address for the machine's own,
        # which it finds by connecting a socket to a public DNS server.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray

    try:
        if address is None:
            _start_local(replicas.count)
        else:
            _join(address)
        yield
    finally:
        ray.shutdown()


def _start_local(count: int) -> None:
    import ray
    from ray._private.node import Node

    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // count)))  # Ray's default is 1
    os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning")  # Serve warns of its own calls at each start
    # Even with the dashboard and the usage statistics off, Ray starts the dashboard's process, and all that it then
    # does is to ask the metadata addresses of three clouds which one this is.
    with patch.object(Node, "start_api_server"):
        ray.init(
            "local",
            num_cpus=count,  # it starts an idle worker for each
            resources={"TPU": 0},  # looking for these can ask a metadata address too
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.WARNING,
        )


def _join(address: str) -> None:
    import ray

    try:
        ray.init(address, logging_level=logging.WARNING)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise MonolaneError(f"cannot join the Ray cluster at {address}: {one_line(error)}") from None


def keep_replica_on_loopback() -> None:
    """For a deployment's constructor. After it, Serve opens a gRPC port on every interface, whatever the node's."""
    import ray
    from ray.serve._private import replica

    if _is_loopback(host := ray.util.get_node_ip_address()):
        add_port = replica.add_port_to_grpc_server  # type: ignore[attr-defined]
        address = f"[{host}]:0" if ":" in host else f"{host}:0"
        replica.add_port_to_grpc_server = lambda server, _: add_port(server, address)  # type: ignore[attr-defined,assignment]


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
