"""The grammar of a Harmony answer: analysis if the model wants it, then the final message or one call."""

from collections.abc import Mapping, Sequence

from monolane.text.harmony.tokens import CHANNEL, CONSTRAIN, END, MESSAGE, NAMESPACE, START
from monolane.text.lark import Lark, literal
from monolane.text.parser import Thinking
from monolane.text.schema import arguments_schema
from monolane.text.tools import Tool


def harmony_grammar(
    lark: Lark, control_ids: Mapping[str, int], thinking: Thinking, content: str | None, tools: Sequence[Tool]
) -> str:
    """The expression of a whole answer. `content` is the one that the final message must match.

    With neither content nor tools, it allows any final message: no one token opens a call, for a bias to ban.
    """
    start, channel, constrain, message, end = (
        f"<[{control_ids[token]}]>" for token in (START, CHANNEL, CONSTRAIN, MESSAGE, END)
    )
    text = lark.terminal("/(?s:.*)/")
    rest = lark.rule(f'{text} {end} {start} "assistant"')  # of a message that another follows
    as_json = lark.rule(f'(" "? {constrain} "json" | " json")? {message}')

    def call(tool: Tool) -> str:
        to, commentary = literal(f" to={NAMESPACE}{tool.name}"), f'{channel} "commentary"'
        return lark.rule(f"({to} {commentary} | {commentary} {to}) {as_json} {lark.json(arguments_schema(tool))}")

    calls = " | ".join(map(call, tools))
    if content is not None:  # no preamble then, since that is text too
        begun = content
        answer = f'{channel} "final" {as_json} {begun}' + (f" | {calls}" if tools else "")
    elif tools:
        begun, answer = f"{rest} ({calls})", f'({channel} "commentary" {message} {rest})? ({calls})'
    else:
        begun, answer = text, f'{channel} "final" {message} {text}'
    if thinking is Thinking.OVER:
        return begun
    analysis = rest if thinking is Thinking.OPEN else f'({channel} "analysis" {message} {rest})?'
    return f"{analysis} ({answer})"
