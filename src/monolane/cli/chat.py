"""`monolane chat`: a conversation in the terminal."""

import contextlib
import os
import sys

from monolane.cli.opening import opened
from monolane.cli.options import (
    AnswerFlags,
    EngineFlags,
    ModelFlags,
    ModelName,
    NoPrefixCache,
    SamplingFlags,
    SystemPrompt,
    TemplateKwargs,
    grouped,
    json_object,
)
from monolane.cli.terminal import aside, complain, decode, read_stdin_line
from monolane.errors import DeviceLostError, MonolaneError

_HINT = "Ctrl-C stops an answer, /clear starts afresh, /exit or Ctrl-D leaves. End a line with \\ to go on typing."


@grouped
def chat(
    model: ModelName,
    engine: EngineFlags,
    source: ModelFlags,
    sampling: SamplingFlags,
    shape: AnswerFlags,
    system: SystemPrompt = None,
    template_kwargs: TemplateKwargs = None,
    no_prefix_cache: NoPrefixCache = False,
) -> None:
    """Hold a conversation, one message a line."""
    params = shape.params(sampling)
    kwargs = json_object("--chat-template-kwargs", template_kwargs)
    if sys.stdin is None:
        raise MonolaneError("standard input is closed, so there is nothing to answer")

    from monolane.cli.answer import Answer, closing_line, opening_messages
    from monolane.llm.request import Chat, Turn

    with opened(model, engine, source, prefix_cache=not no_prefix_cache) as pipeline:
        if sys.stdin.isatty():
            _enable_line_editing()
            aside.print(_HINT, style="dim")
        history = opening_messages(system)
        while (text := _read_message()) is not None and text.strip() != "/exit":
            if text.strip() == "/clear":
                history = opening_messages(system)
            elif text.strip():
                messages = [*history, {"role": "user", "content": text}]
                answer, finished = Answer(), None
                try:
                    turn = Turn(input=Chat(messages=messages, template_kwargs=kwargs), params=params)
                    finished = answer.receive(pipeline, turn)
                    aside.print(closing_line(finished.stats, pipeline.info), style="dim")
                except KeyboardInterrupt:
                    aside.print("stopped", style="dim")
                except MonolaneError as error:
                    # A person can shorten the message or /clear, but a script's later lines would count on this one.
                    if isinstance(error, DeviceLostError) or not sys.stdin.isatty():
                        raise
                    complain(error)
                if finished or answer.text or answer.reasoning:
                    history = [*messages, answer.as_message()]


def _enable_line_editing() -> None:
    with contextlib.suppress(ImportError):
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # pasted code is one message, however many lines


def _read_message() -> str | None:
    """None at the end of the input."""
    lines: list[str] = []
    while (line := _read_line("... " if lines else ">>> ")) is not None:
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            break
    return "\n".join(lines) if lines else None


def _read_line(prompt: str) -> str | None:
    if not sys.stdin.isatty():
        return read_stdin_line()
    while True:
        try:
            if not sys.stdout.isatty():  # where `input` would write its prompt
                aside.print(prompt, end="")
            return decode(os.fsencode(input(prompt if sys.stdout.isatty() else "")), "the message")
        except EOFError:
            aside.print()
            return None
        except (MonolaneError, UnicodeDecodeError) as error:
            complain(MonolaneError(error))
