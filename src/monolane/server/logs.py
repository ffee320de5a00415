"""The server's log: one record a line, with its time, its level and the id of the request that it belongs to."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime

from monolane.server.options import ServerOptions

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


@contextmanager
def logs_to_stderr(options: ServerOptions) -> Iterator[None]:
    """Writes our records, and the warnings and errors of libraries, in the chosen format."""
    level = logging.getLevelNamesMapping()[options.log_level.upper()]
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(JsonFormatter() if options.log_format == "json" else TextFormatter())
    handler.setLevel(level)
    root, ours = logging.getLogger(), logging.getLogger("monolane")
    usual_level = ours.level
    root.addHandler(handler)
    ours.setLevel(level)
    logging.captureWarnings(True)
    try:
        yield
    finally:
        logging.captureWarnings(False)
        ours.setLevel(usual_level)
        root.removeHandler(handler)


class TextFormatter(logging.Formatter):
    """Messages quote what clients sent, so nothing in one may start a line or reach a terminal as a command."""

    def format(self, record: logging.LogRecord) -> str:
        owner = f" [{known}]" if (known := request_id.get()) else ""
        lines = [f"{_time(record)} {record.levelname}{owner} {record.getMessage().rstrip()}"]
        if record.exc_info:
            lines += ("    " + line for line in self.formatException(record.exc_info).split("\n"))
        return "\n".join(map(_printable, lines))


class JsonFormatter(logging.Formatter):
    """A record's `fields`, given as `extra`, become keys of their own."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": _time(record),
            "level": record.levelname,
            "logger": record.name,
            "request_id": request_id.get(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _printable(line: str) -> str:
    return line if line.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
