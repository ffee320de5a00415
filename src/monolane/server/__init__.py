"""The HTTP server: OpenAI's and Anthropic's APIs over one `Pipeline`."""

from typing import TYPE_CHECKING

from monolane.server.options import ServerOptions
from monolane.server.run import listen, load_and_serve, serve

if TYPE_CHECKING:
    from monolane.server.app import create_app

__all__ = ["ServerOptions", "create_app", "listen", "load_and_serve", "serve"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # The routes import torch. That takes seconds, during which `/live` must answer already.
        if name == "create_app":
            from monolane.server.app import create_app

            return create_app
        raise AttributeError(f"module 'monolane.server' has no attribute {name!r}")
