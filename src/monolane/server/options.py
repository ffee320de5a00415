"""What the operator chooses, and the limits that every server has."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from monolane.errors import MonolaneError

MAX_BODY_BYTES = 16 << 20  # a history of a million tokens takes about 5 MB
MAX_BODY_VALUES = 250_000  # each costs microseconds to check and 16 MiB hold millions; an agent's turn has about 20
MAX_UPLOAD_S = 60  # or a client that vanished in mid-body would hold its place in the queue for good
MAX_UNREAD_S = 60  # the same for a client that has stopped reading its reply
MAX_NESTING = 200  # the JSON parser's own limit, which leaves Python's stack room to walk what it lets through
MAX_PROMPTS = 256  # in one request for completions

LOG_FORMATS = ("text", "json")
LOG_LEVELS = ("debug", "info", "warning", "error", "critical")

_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/?#*\s]+")
_ROOT_PATH = re.compile(r"(/[\w.~:@+-]+)*", re.ASCII)


@dataclass(frozen=True)
class ServerOptions:
    host: str = "127.0.0.1"
    port: int = 8000  # 0 takes any free one
    api_key: str | None = field(default=None, repr=False)
    served_model_name: str | None = None  # short for a single name, or the first of several
    served_model_names: Sequence[str] = ()  # replies carry the first; the checkpoint's name if there is none
    allowed_origins: Sequence[str] = ()  # pages from these may call the server; "*" allows any
    root_path: str = ""  # the prefix under which a proxy shows the server
    shutdown_timeout_s: float = 0.0  # how long the requests in flight may go on after SIGTERM
    log_format: str = "text"
    log_level: str = "info"
    open_metrics: bool = False  # `/metrics` needs no key

    def __post_init__(self) -> None:
        self._normalise()
        # `--api-key "$KEY"` with the variable unset must not start a server that is open to all.
        if self.api_key is not None and not self.api_key.strip():
            raise MonolaneError("the API key is empty")
        if not 0 <= self.port <= 65535:
            raise MonolaneError(f"the port must be from 0 to 65535, not {self.port}")
        for origin in self.allowed_origins:
            if not _ORIGIN.fullmatch(origin):
                raise MonolaneError(f"an allowed origin must be * or like https://example.com:8443, not {origin!r}")
        if not _ROOT_PATH.fullmatch(self.root_path):
            raise MonolaneError(f"the root path must be a plain path such as /llm, not {self.root_path!r}")
        if not 0 <= self.shutdown_timeout_s < math.inf:
            raise MonolaneError(f"the shutdown timeout must be 0 or more seconds, not {self.shutdown_timeout_s}")
        if self.log_format not in LOG_FORMATS:
            raise MonolaneError(f"the log format must be {' or '.join(LOG_FORMATS)}, not {self.log_format!r}")
        if self.log_level not in LOG_LEVELS:
            raise MonolaneError(f"the log level must be one of {', '.join(LOG_LEVELS)}, not {self.log_level!r}")

    def _normalise(self) -> None:
        """Brings each value to the one spelling that the server compares with."""
        names = (self.served_model_name, *_as_tuple(self.served_model_names))
        root = self.root_path.strip("/")
        normal = {
            "served_model_names": tuple(dict.fromkeys(filter(None, names))),
            "allowed_origins": tuple(origin.lower().removesuffix("/") for origin in _as_tuple(self.allowed_origins)),
            "root_path": root and f"/{root}",
            "log_level": self.log_level.lower(),
        }
        for name, value in normal.items():
            object.__setattr__(self, name, value)


def _as_tuple(values: Sequence[str]) -> tuple[str, ...]:
    return (values,) if isinstance(values, str) else tuple(values)
