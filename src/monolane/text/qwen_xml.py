"""Tool calls as Qwen3-Coder and Qwen3.5 write them, and their grammar.

<function=read>
<parameter=path>
a.py
</parameter>
</function>
"""

import re
from collections.abc import Sequence

from monolane.errors import RequestError
from monolane.text.calls import CALL_OPEN
from monolane.text.controls import valid_text
from monolane.text.lark import Lark, literal, without
from monolane.text.schema import REMARKS, Schema, arguments_schema, choices, listed_values, standalone, types
from monolane.text.tools import Tool
from monolane.text.xml_parameters import FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END
from monolane.text.xml_reader import XmlReader
from monolane.text.xml_values import to_json

# What bare text cannot be held to. Refusing these is better than a guarantee that does not hold.
_COMBINATORS = frozenset({"$ref", "allOf", "anyOf", "oneOf", "not", "if"})
_ACROSS_PARAMETERS = frozenset({"minProperties", "maxProperties", "dependentRequired", "dependentSchemas"})
# A string must not be read back as another type of its parameter, whose conditions it has not been held to. The
# first character decides where it can, because the lexer never returns from a string to try the other type.
_LOOKS_LIKE = {
    "boolean": r"([Tt]rue|[Ff]alse)\s*",
    "integer": "[-0-9](?s:.*)",
    "number": "[-0-9](?s:.*)",
    "array": r"\[(?s:.*)",
    "object": r"\{(?s:.*)",
}


class QwenXml:
    def opening(self, name: str) -> str:
        return f"{CALL_OPEN}\n{FUNCTION}{name}>"

    def bare_openings(self, tools: Sequence[Tool]) -> Sequence[str]:
        return [f"{FUNCTION}{tool.name}>\n{tag}" for tool in tools for tag in (PARAMETER, FUNCTION_END)]

    def reader(self, tools: Sequence[Tool]) -> XmlReader:
        return XmlReader(tools)

    def grammar(self, tool: Tool, lark: Lark) -> str:
        root = arguments_schema(tool)
        if not (forms := choices(root, root)):
            raise RequestError(f"nothing satisfies the schema of the tool {tool.name}")
        parameters = " | ".join(_parameters_grammar(tool, form, root, lark) for form in forms)
        return f"{literal(FUNCTION + tool.name + '>')} ({parameters})"


def _parameters_grammar(tool: Tool, form: Schema, root: Schema, lark: Lark) -> str:
    """The declared parameters in their order, as llguidance has it for JSON."""
    properties, required = form.get("properties", {}), form.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list) or set(map(type, required)) - {str}:
        raise RequestError(f"the schema of the tool {tool.name} has malformed properties or required")
    _refuse_keywords(tool, form, _COMBINATORS | _ACROSS_PARAMETERS)
    steps = []
    for key in dict.fromkeys([*properties, *required]):
        if ">" in key:
            raise RequestError(f"this model cannot write the parameter {key!r} of the tool {tool.name}")
        options = choices(properties.get(key), root)
        kinds = {kind for choice in options if choice.keys() - REMARKS - {"type"} for kind in types(choice)}
        values = [_value_grammar(tool, choice, kinds, root, lark) for choice in options]
        if values := [value for value in values if value]:
            opening = literal(f"\n{PARAMETER}{key}>\n")
            steps.append(f"({opening} ({' | '.join(values)})){'' if key in required else '?'}")
        elif key in required:
            raise RequestError(f"nothing satisfies the parameter {key!r} of the tool {tool.name}")
    return " ".join([*steps, literal("\n" + FUNCTION_END)])


def _value_grammar(tool: Tool, choice: Schema, kinds: set[str], root: Schema, lark: Lark) -> str:
    """A value and its closing tag. `kinds` are the types on which its parameter sets conditions."""
    end = "\n" + PARAMETER_END
    if (values := listed_values(choice)) is not None:
        return " | ".join(literal((value if isinstance(value, str) else to_json(value)) + end) for value in values)
    if types(choice) - {"string"}:
        return f"{lark.json(standalone(choice, root))} {literal(end)}"
    _refuse_keywords(tool, choice, _COMBINATORS)
    shortest, longest = choice.get("minLength", 0), choice.get("maxLength", "")
    if type(shortest) is not int or (type(longest) is not int and "maxLength" in choice):
        raise RequestError(f"the schema of the tool {tool.name} has a length that is no whole number")
    conditions = [f"/(?s:.{{{shortest},{longest}}})/", without(PARAMETER_END)]
    conditions += [rf"~/\s*{looks}/" for kind, looks in _LOOKS_LIKE.items() if kind in kinds]
    if "pattern" in choice:
        conditions.append(_pattern_grammar(str(choice["pattern"])))
    if not choice.keys() & {"minLength", "maxLength", "pattern"}:
        # The last newline may count as part of a free string. Then no line end within it changes the lexer's state,
        # and llguidance reuses its mask instead of walking the vocabulary for milliseconds.
        end = PARAMETER_END
    return lark.terminal(f"({' & '.join(conditions)}) {literal(end)}")


def _pattern_grammar(pattern: str) -> str:
    """A schema's pattern may match anywhere. Matching the whole value is stricter, so it keeps the guarantee."""
    from llguidance import regex_to_lark

    before = "" if pattern.startswith("^") or "|" in pattern else "(?s:.*)"
    after = "" if pattern.endswith("$") or "|" in pattern else "(?s:.*)"
    body = re.sub(r"(?<!\\)\$$", "", pattern.removeprefix("^"))
    return f"/{before}(?:{regex_to_lark(valid_text(body), 'dw')}){after}/"


def _refuse_keywords(tool: Tool, schema: Schema, keywords: frozenset[str]) -> None:
    if used := keywords & schema.keys():
        raise RequestError(f"the schema of the tool {tool.name} uses {min(used)} where XML calls cannot be held to it")
