"""The OpenAPI description. Its request schemas come from the classes that check the bodies, so they cannot drift."""

import re
from collections.abc import Callable, Set
from dataclasses import dataclass
from importlib.metadata import version
from typing import cast

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core.core_schema import BeforeValidatorFunctionSchema

from monolane.server import tokens
from monolane.server.dialects import chat, completions, messages, responses
from monolane.server.dialects.protocol import Json

_OBJECT = {"schema": {"type": "object"}}
_TEXT = {"schema": {"type": "string"}}
_JSON = {"application/json": _OBJECT}
_JSON_OR_EVENTS = _JSON | {"text/event-stream": _TEXT}

_SHORTHANDS = (("string", "text"), ("boolean", True))

_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["type", "message"],
            "properties": {"type": {"type": "string"}, "message": {"type": "string"}},
        }
    },
}


@dataclass(frozen=True)
class _Operation:
    path: str
    summary: str
    body: type[BaseModel] | None = None  # a route with a body takes POST, and any other GET
    content: Json | None = None  # of the reply, unless that is one JSON object


_OPERATIONS = (
    _Operation("/v1/chat/completions", "OpenAI's chat completions", chat.Request, _JSON_OR_EVENTS),
    _Operation("/v1/completions", "OpenAI's completions", completions.Request, _JSON_OR_EVENTS),
    _Operation("/v1/responses", "OpenAI's Responses, without stored state", responses.Request, _JSON_OR_EVENTS),
    _Operation("/v1/messages", "Anthropic's Messages", messages.Request, _JSON_OR_EVENTS),
    _Operation("/v1/messages/count_tokens", "The length of a Messages prompt", messages.Request),
    _Operation("/v1/models", "The served names"),
    _Operation("/v1/models/{name}", "The model, under any name"),
    _Operation("/tokenize", "The token ids of a text or a conversation", tokens.TokenizeRequest),
    _Operation("/detokenize", "The text of token ids", tokens.DetokenizeRequest),
    _Operation("/tokenizer_info", "The tokenizer's special tokens and chat template"),
    _Operation("/live", "Whether the process should be left running"),
    _Operation("/ready", "Whether the server should get requests"),
    _Operation("/health", "As /ready, but it waits for the model to load"),
    _Operation("/metrics", "Metrics for Prometheus", content={"text/plain": _TEXT}),
    _Operation("/version", "Monolane's version"),
    _Operation("/openapi.json", "This description"),
)


class _WithShorthands(GenerateJsonSchema):
    """Some fields take a string or a boolean in place of their list or object, which only their validators know."""

    def function_before_schema(self, schema: BeforeValidatorFunctionSchema) -> JsonSchemaValue:
        described = super().function_before_schema(schema)
        expand = cast(Callable[[object], object], schema["function"]["function"])
        short = [{"type": kind} for kind, sample in _SHORTHANDS if isinstance(expand(sample), list | dict)]
        return {"anyOf": [described, *short]} if short else described


def description(root_path: str, open_paths: Set[str] | None) -> Json:
    """`open_paths` need no key, and it is None on a server that has none."""
    references, definitions = models_json_schema(
        [(operation.body, "validation") for operation in _OPERATIONS if operation.body],
        ref_template="#/components/schemas/{model}",
        schema_generator=_WithShorthands,
    )
    paths = {}
    for operation in _OPERATIONS:
        entry: Json = {
            "operationId": "_".join(re.findall(r"\w+", operation.path)),
            "summary": operation.summary,
            "parameters": [
                {"name": name, "in": "path", "required": True, **_TEXT}
                for name in re.findall(r"\{(\w+)\}", operation.path)
            ],
            "responses": {
                "200": {"description": "Success", "content": operation.content or _JSON},
                "default": {
                    "description": "An error, in the shape of the route's API",
                    "content": {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}},
                },
            },
        }
        if operation.body:
            schema = references[operation.body, "validation"]
            entry["requestBody"] = {"required": True, "content": {"application/json": {"schema": schema}}}
        if open_paths is not None and operation.path not in open_paths:
            entry["security"] = [{"bearer": []}, {"header": []}]
        paths[operation.path] = {"post" if operation.body else "get": entry}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Monolane", "version": version("monolane")},
        "servers": [{"url": root_path or "/"}],
        "paths": paths,
        "components": {
            "schemas": {**definitions["$defs"], "Error": _ERROR},
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer"},
                "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
        },
    }
