"""What a structured answer must be, and the grammar that says so."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from monolane.errors import RequestError, one_line
from monolane.sampling import StructuredOutputsParams
from monolane.text.calls import CALL_CLOSE, CALL_OPEN, CallFormat
from monolane.text.controls import valid_text
from monolane.text.harmony.grammar import harmony_grammar
from monolane.text.lark import Lark, literal
from monolane.text.parser import THINK_CLOSE, THINK_OPEN, Thinking
from monolane.text.schema import checked
from monolane.text.tools import Tool

_ANY_TEXT = "/(?s:.*)/"
_NEWLINES = r"/\n{1,2}/"


@dataclass(frozen=True, kw_only=True)
class Structure:
    """What an answer must be, after any reasoning: text of this form, or calls of these tools, or either."""

    thinking: Thinking = Thinking.OVER
    content: StructuredOutputsParams | None = None
    call_format: CallFormat | None = None
    tools: Sequence[Tool] = ()
    single_call: bool = False

    def source(self, control_ids: Mapping[str, int], *, harmony: bool) -> str:
        """The grammar, as llguidance takes it."""
        lark = Lark()
        content = None if self.content is None else _content(self.content, lark)
        if harmony:
            return lark.source(harmony_grammar(lark, control_ids, self.thinking, content, self.tools))
        answers = [] if content is None else [content]
        if self.call_format is not None:
            bodies = " | ".join(lark.rule(self.call_format.grammar(tool, lark)) for tool in self.tools)
            call = lark.rule(f'{_tag(CALL_OPEN, control_ids)} "\\n" ({bodies}) "\\n" {_tag(CALL_CLOSE, control_ids)}')
            answers.append(call if self.single_call else f'{call} ("\\n" {call})*')
        return lark.source(f"{_reasoning(self.thinking, control_ids, lark)} ({' | '.join(answers)})")


def _content(content: StructuredOutputsParams, lark: Lark) -> str:
    from llguidance import regex_to_lark
    from llguidance.gbnf_to_lark import any_to_lark

    if content.regex is not None:
        return lark.terminal(f"/(?:{regex_to_lark(valid_text(content.regex), 'dw')})/")
    if content.choice is not None:
        return lark.terminal(" | ".join(map(literal, content.choice)))
    if content.grammar is not None:
        try:
            source = any_to_lark(content.grammar)
        except Exception as error:  # llguidance raises plain `Exception` for a missing rule
            raise RequestError(f"the grammar is neither GBNF nor Lark with a start rule: {one_line(error)}") from None
        return lark.grammar(source)
    return lark.json(checked("the JSON schema", content.json_schema))


def _reasoning(thinking: Thinking, control_ids: Mapping[str, int], lark: Lark) -> str:
    if thinking is Thinking.OVER:
        return ""
    if THINK_CLOSE in control_ids:
        rest = f"{_ANY_TEXT} {_tag(THINK_CLOSE, control_ids)} {_NEWLINES}?"
    else:
        rest = f"{lark.rule(f'{_ANY_TEXT} {literal(THINK_CLOSE)}', '[lazy]')} {_NEWLINES}?"
    return rest if thinking is Thinking.OPEN else f"({_tag(THINK_OPEN, control_ids)} {rest})?"


def _tag(tag: str, control_ids: Mapping[str, int]) -> str:
    return f"<[{control_ids[tag]}]>" if tag in control_ids else literal(tag)
