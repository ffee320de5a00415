"""The playground's side of the server: its static files, and the route that turns its Markdown into elements."""

import asyncio
import json
import subprocess
import sys
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from monolane.errors import BusyError, MonolaneError
from monolane.server.failures import BodyTooLargeError, SlowBodyError

MAX_MARKDOWN_BYTES = 1 << 20  # an answer of 250,000 tokens
MAX_MARKDOWN_REQUESTS = 16  # a page sends one at a time
_MAX_UPLOAD_S = 20

_FOLDER = Path(__file__).parent / "playground"
_RENDERER = Path(__file__).parent / "markdown.py"

# The `mimetypes` module asks the system, and some systems call JavaScript plain text.
_MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "content-security-policy": (
        "default-src 'self'; object-src 'none'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def playground_files() -> Mapping[str, Response]:
    """Each file under its URL path. They are read once, so no part of a request ever reaches the file system."""
    files = {
        f"/{path.name}": Response(path.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[path.suffix])
        for path in _FOLDER.glob("*")
        if path.suffix in _MEDIA_TYPES
    }
    return files | {"/": files["/index.html"]}


def markdown_route() -> Route:
    """Takes Markdown as plain text, and answers with what `markdown.render` makes of it."""
    return Route("/playground/markdown", _Renderer().respond, methods=["POST"], include_in_schema=False)


class _Renderer:
    """Runs `markdown.py` from the first request on, and gives it one text at a time. It limits its own CPU time."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="monolane-markdown")
        self._process: subprocess.Popen[bytes] | None = None
        self._requests = 0

    async def respond(self, request: Request) -> Response:
        if self._requests >= MAX_MARKDOWN_REQUESTS:
            raise BusyError(f"{MAX_MARKDOWN_REQUESTS} texts are waiting to be drawn")
        self._requests += 1
        try:
            text = await _read_text(request)
            tree = await asyncio.get_running_loop().run_in_executor(self._thread, self._render, text)
        finally:
            self._requests -= 1
        return Response(tree, headers=_HEADERS, media_type="application/json")

    def _render(self, text: str) -> bytes:
        if self._process is None or self._process.poll() is not None:
            # -P keeps this folder's modules from hiding others. In its own session, Ctrl-C does not reach it.
            command = [sys.executable, "-P", str(_RENDERER)]
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
            weakref.finalize(self, _end, self._process)
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(text).encode() + b"\n")
            self._process.stdin.flush()
        tree = self._process.stdout.readline()
        if not tree.endswith(b"\n"):
            raise MonolaneError(f"the process that draws Markdown ended with status {self._process.wait()}")
        return tree


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), process:  # which closes the pipes and waits
        process.kill()


async def _read_text(request: Request) -> str:
    body = bytearray()
    try:
        async with asyncio.timeout(_MAX_UPLOAD_S):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_MARKDOWN_BYTES:
                    raise BodyTooLargeError(f"the text is larger than the limit of {MAX_MARKDOWN_BYTES >> 20} MiB")
    except TimeoutError:
        raise SlowBodyError(f"the text did not arrive within {_MAX_UPLOAD_S} seconds") from None
    return body.decode(errors="replace")
