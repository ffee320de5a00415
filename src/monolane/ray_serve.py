"""The entry point for Ray Serve's own config, and so for KubeRay: `import_path: monolane.ray_serve:build_app`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from monolane.cli.serve import replicas_from

if TYPE_CHECKING:
    from ray.serve import Application

__all__ = ["build_app"]


def build_app(args: Mapping[str, Any]) -> "Application":
    """`args` has `model`, and any flags of `monolane serve` as a `--config` file has them."""
    from monolane.replicas.application import application

    return application(*replicas_from(args))
