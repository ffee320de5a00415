"""Several copies of the server behind one address, on Ray Serve. Importing this package does not import Ray.

Serve's HTTP proxy passes each request to `ingress.py`, which reads its body. `router.py` then picks one of the replicas
in `replica.py`, each of which is the ordinary server's app over a pipeline of its own.
"""

from monolane.replicas.options import ReplicaOptions
from monolane.replicas.run import serve

__all__ = ["ReplicaOptions", "serve"]
