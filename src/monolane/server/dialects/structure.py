"""The form that an answer must take, under each of the names that APIs and servers have for it."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from monolane.errors import RequestError
from monolane.sampling import StructuredOutputsParams
from monolane.server.dialects.body import Shape, required
from monolane.server.dialects.protocol import Json
from monolane.server.failures import FieldError

_ANY_OBJECT: Json = {"type": "object"}
_NAMED_FORMATS = {"json": _ANY_OBJECT, "text": None}


class _Schema(Shape):
    schema_: Json | None = Field(default=None, alias="schema")
    name: str | None = None
    description: str | None = None

    def described(self) -> Json | None:
        """A model that is shown the schema finds the format's description in it."""
        if self.schema_ is None or not self.description:
            return self.schema_
        own = self.schema_.get("description")
        both = f"{self.description}\n\n{own}" if own and own != self.description else self.description
        return self.schema_ | {"description": both}


class Format(_Schema):
    """The APIs' own object. In chat and completions the schema lies one level down, under `json_schema`."""

    type: str
    json_schema: _Schema | None = None

    @property
    def schema_name(self) -> str | None:
        return self.json_schema.name if self.json_schema else self.name

    def schema_of(self, field: str) -> Json | None:
        schema = self.json_schema.described() if self.json_schema else self.described()
        match self.type:
            case "text":
                return None
            case "json_object":  # llama.cpp's clients add a schema
                return schema or _ANY_OBJECT
            case "json_schema":
                nested = field == "response_format"
                return required(schema, f"{field}.json_schema.schema" if nested else f"{field}.schema")
        raise FieldError(f"{field}.type", f"must be text, json_object or json_schema, not {self.type!r:.80}")


class _StructuredOutputs(Shape):
    json_: Any = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


_EmptyAsNone = BeforeValidator(lambda value: None if value == "" else value)  # some clients send "" for no constraint


class StructureFields(Shape):
    structured_outputs: _StructuredOutputs = _StructuredOutputs()  # vLLM's, and then its older names
    guided_json: Annotated[Any, _EmptyAsNone] = None
    guided_regex: Annotated[str | None, _EmptyAsNone] = None
    guided_choice: list[str] | None = None
    guided_grammar: Annotated[str | None, _EmptyAsNone] = None
    regex: Annotated[str | None, _EmptyAsNone] = None  # SGLang's
    ebnf: Annotated[str | None, _EmptyAsNone] = None
    json_schema: Annotated[Any, _EmptyAsNone] = None  # SGLang's and llama.cpp's
    grammar: Annotated[str | None, _EmptyAsNone] = None  # llama.cpp's
    format: Annotated[Literal["json", "text"] | Json | None, _EmptyAsNone] = None  # Ollama's

    def structure(self, formats: Mapping[str, Format | None]) -> StructuredOutputsParams | None:
        """The one thing that the request asks for. `formats` are the API's own fields, by their names."""
        own = self.structured_outputs
        demands: dict[str, tuple[str, Any]] = {
            **{field: ("json", form.schema_of(field)) for field, form in formats.items() if form},
            "structured_outputs.json": ("json", own.json_),
            "structured_outputs.json_object": ("json", _ANY_OBJECT if own.json_object else None),
            "structured_outputs.regex": ("regex", own.regex),
            "structured_outputs.choice": ("choice", own.choice),
            "structured_outputs.grammar": ("grammar", own.grammar),
            "guided_json": ("json", self.guided_json),
            "guided_regex": ("regex", self.guided_regex),
            "guided_choice": ("choice", self.guided_choice),
            "guided_grammar": ("grammar", self.guided_grammar),
            "regex": ("regex", self.regex),
            "ebnf": ("grammar", self.ebnf),
            "json_schema": ("json", self.json_schema),
            "grammar": ("grammar", self.grammar),
            "format": ("json", _NAMED_FORMATS[self.format] if isinstance(self.format, str) else self.format),
        }
        given = [(field, demand) for field, demand in demands.items() if demand[1] is not None]
        # Clients ask for any JSON object beside a schema, to reach servers that know only one of the two.
        if any(kind == "json" and value != _ANY_OBJECT for _, (kind, value) in given):
            given = [(field, demand) for field, demand in given if demand != ("json", _ANY_OBJECT)]
        if not given:
            return None
        (first, (kind, value)), *others = given
        for field, demand in others:
            if demand != (kind, value):
                raise FieldError(field, f"cannot go with {first}, since an answer can follow only one of them")
        try:
            return StructuredOutputsParams(**{kind: value})
        except RequestError as error:
            raise FieldError(first, str(error).removeprefix(f"structured_outputs.{kind} ")) from None
