"""The Responses API's kinds of tool, each shown to the model as a plain function."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pydantic import Field

from monolane.llm.request import Tool
from monolane.server.dialects.body import Shape, Typed, required
from monolane.server.dialects.protocol import Json
from monolane.server.dialects.tools import check_callers, check_hosted, described

CUSTOM_ARGUMENT = "input"  # a custom tool takes free text, which the model passes as this one argument
SEARCH_NAME = "tool_search"  # of the function that stands for a client's search for more tools
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_ARGUMENT: {"type": "string", "description": "The tool's whole input, as plain text"}},
    "required": [CUSTOM_ARGUMENT],
}


class _InputFormat(Shape):
    syntax: str = ""
    definition: str | None = None


class _Environment(Shape):
    type: str = ""


class ToolSpec(Shape):
    type: str
    name: str | None = Field(default=None, min_length=1)
    description: str | None = None
    parameters: Json | None = None
    output_schema: Json | None = None
    allowed_callers: list[str] | None = None
    format: _InputFormat = _InputFormat()
    tools: list["ToolSpec"] = Field(default_factory=list)  # of a namespace
    execution: str | None = None
    environment: Typed[_Environment] = _Environment()

    @property
    def runs_at_openai(self) -> bool:
        """For the types of tool that either side may run."""
        return self.execution == "server" or self.environment.type.startswith("container")


@dataclass(frozen=True, kw_only=True)
class Offer:
    """A function as the model sees it, and what it is to the client."""

    function: Tool
    name: str
    namespace: str | None
    kind: Literal["function", "custom", "tool_search"]


def qualified(namespace: str | None, name: str) -> str:
    """The function's name in the prompt. Codex's instructions call those of the namespace `functions` by bare names."""
    return f"{namespace.rstrip('_')}__{name}" if namespace and namespace != "functions" else name


def offers(specs: Sequence[ToolSpec], field: str, namespace: str | None = None) -> Iterator[Offer]:
    """Hosted tools such as `web_search` are skipped: nobody here could run them, and the others stay callable."""
    for number, spec in enumerate(specs):
        where = f"{field}.{number}"
        if spec.type in ("function", "custom"):
            yield _function(spec, where, namespace)
        elif spec.type == "namespace":
            yield from _namespace(spec, where)
        elif spec.type == "tool_search":
            if spec.execution == "client":  # OpenAI's own search has nothing to find: all tools are in the prompt
                function = Tool(name=SEARCH_NAME, description=spec.description, parameters=spec.parameters)
                yield Offer(function=function, name=SEARCH_NAME, namespace=None, kind="tool_search")
        elif not spec.runs_at_openai:
            check_hosted(spec.type, where, defined=spec.parameters is not None)


def _function(spec: ToolSpec, field: str, namespace: str | None) -> Offer:
    name = required(spec.name, f"{field}.name")
    check_callers(spec.allowed_callers, field)
    if spec.type == "custom":
        title = f"`{CUSTOM_ARGUMENT}` must follow this {spec.format.syntax} grammar:"
        description = described(spec.description, title, spec.format.definition)
        function = Tool(name=qualified(namespace, name), description=description, parameters=_CUSTOM_PARAMETERS)
        return Offer(function=function, name=name, namespace=namespace, kind="custom")
    description = described(spec.description, "Its result follows this schema:", spec.output_schema)
    function = Tool(name=qualified(namespace, name), description=description, parameters=spec.parameters)
    return Offer(function=function, name=name, namespace=namespace, kind="function")


def _namespace(spec: ToolSpec, field: str) -> list[Offer]:
    """Its description may hold an MCP server's instructions. They are shown once, with its first tool."""
    name = required(spec.name, f"{field}.name")
    members = list(offers(spec.tools, f"{field}.tools", name))
    if members:
        first = members[0]
        description = described(first.function.description, f"About all the tools of {name}:", spec.description)
        members[0] = replace(first, function=replace(first.function, description=description))
    return members
