"""The routes."""

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from monolane.errors import MonolaneError
from monolane.llm.pipeline import Pipeline
from monolane.server.auth import RequireKey
from monolane.server.dialects import chat, completions, messages, responses
from monolane.server.exchange import Endpoint, read_body
from monolane.server.failures import Failure
from monolane.server.options import ServerOptions
from monolane.server.page import markdown_route, playground_files
from monolane.server.service import Service


def create_app(pipeline: Pipeline, options: ServerOptions) -> FastAPI:
    """The ASGI application. The pipeline stays the caller's to close."""
    service = Service(pipeline, (*options.served_model_names, pipeline.checkpoint.name)[0])
    card = _model_card(service)
    files = playground_files()

    async def health(request: Request) -> Response:
        if outage := service.outage:
            raise outage
        return JSONResponse({"status": "ok"})

    async def metrics(request: Request) -> Response:
        return Response(service.metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    async def models(request: Request) -> Response:
        name = service.model_name
        return JSONResponse({"object": "list", "data": [card], "has_more": False, "first_id": name, "last_id": name})

    async def model(request: Request) -> Response:
        return JSONResponse(card)  # every name is an alias

    async def count_tokens(request: Request) -> Response:
        with service.admit() as feed:
            body = await read_body(request, feed)
            count = await service.offload(lambda: pipeline.count_tokens(messages.conversation(body)))
        return JSONResponse({"input_tokens": count})

    def post(path: str, endpoint: Endpoint | Callable[[Request], Awaitable[Response]]) -> Route:
        return Route(path, endpoint, methods=["POST"])

    app = FastAPI(
        routes=[
            post("/v1/chat/completions", Endpoint(service, chat.translate)),
            post("/v1/responses", Endpoint(service, responses.translate)),
            post("/v1/messages", Endpoint(service, messages.translate)),
            post("/v1/messages/count_tokens", count_tokens),
            post("/v1/completions", Endpoint(service, completions.translate)),
            Route("/v1/models", models),
            Route("/v1/models/{name:path}", model),
            Route("/health", health),
            Route("/metrics", metrics),
            markdown_route(),
            *(Route(path, file, methods=["GET"]) for path, file in files.items()),
        ],
        exception_handlers=dict.fromkeys((HTTPException, MonolaneError, ClientDisconnect, Exception), _refuse),
        openapi_url=None,  # FastAPI's documentation pages load their scripts from elsewhere
    )
    app.state.service = service
    if options.api_key is not None:
        app.add_middleware(RequireKey, key=options.api_key, open_paths={"/health", *files})
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=400)  # which nobody reads
    if isinstance(error, HTTPException):
        cause = f"{error.detail.lower()}: {request.method} {request.scope['path']}"
        response = Failure(error.status_code, cause).response(request)
        response.headers.update(error.headers or {})
        return response
    return Failure.of(error).response(request)


def _model_card(service: Service) -> dict[str, Any]:
    """One object with the fields of OpenAI's, vLLM's and Anthropic's."""
    pipeline, now = service.pipeline, datetime.now(UTC)
    dtype = pipeline.engine.backend.dtype
    return {
        "id": service.model_name,
        "object": "model",
        "created": int(now.timestamp()),
        "owned_by": "monolane",
        "max_model_len": pipeline.info.max_positions,
        "type": "model",
        "display_name": service.model_name,
        "created_at": now.isoformat(timespec="seconds"),
        "lifecycle": "active",
        "monolane": {
            "backend": pipeline.info.name,
            "device": pipeline.info.device_name,
            "bandwidth_bytes_per_s": pipeline.info.bandwidth_bytes_per_s,
            "bytes_per_token": pipeline.model.bytes_per_token(dtype, 0),
        },
    }
