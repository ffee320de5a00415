"""`monolane generate`: one prompt, one answer."""

import os
from dataclasses import asdict
from typing import Annotated

import typer

from monolane.cli.opening import opened
from monolane.cli.options import (
    AnswerFlags,
    AsJson,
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
from monolane.cli.terminal import aside, decode, print_json, read_stdin
from monolane.errors import MonolaneError


@grouped
def generate(
    model: ModelName,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The text, or - to read it from standard input.")],
    engine: EngineFlags,
    source: ModelFlags,
    sampling: SamplingFlags,
    shape: AnswerFlags,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    system: SystemPrompt = None,
    template_kwargs: TemplateKwargs = None,
    as_json: AsJson = False,
    logprobs: Annotated[int | None, typer.Option(help="With --json: logprobs, with this many alternatives.")] = None,
    no_prefix_cache: NoPrefixCache = False,
) -> None:
    """Stream the answer to one prompt."""
    for_template = (system, template_kwargs, source.chat_template, source.default_chat_template_kwargs)
    if raw and any(each is not None for each in for_template):
        raise MonolaneError("--system and the chat template's flags need that template, which --raw leaves out")
    if logprobs is not None and not as_json:
        raise MonolaneError("--logprobs needs --json")
    params = shape.params(sampling, logprobs=logprobs)
    kwargs = json_object("--chat-template-kwargs", template_kwargs)
    text = _read_prompt(prompt, raw)

    from monolane.cli.answer import Answer, closing_line, opening_messages
    from monolane.llm.request import Chat, Completion, Turn

    messages = [*opening_messages(system), {"role": "user", "content": text}]
    turn = Turn(
        input=Completion(prompt=text) if raw else Chat(messages=messages, template_kwargs=kwargs), params=params
    )
    with opened(model, engine, source, prefix_cache=not no_prefix_cache) as pipeline:
        answer = Answer(shown=not as_json)
        finished = answer.receive(pipeline, turn)
        if as_json:
            print_json(
                {
                    "text": answer.text,
                    "reasoning": answer.reasoning or None,
                    "token_ids": [token.id for token in answer.tokens],
                    "finish_reason": finished.reason,
                    "logprobs": None if logprobs is None else [token.logprobs for token in answer.tokens],
                    "stats": asdict(finished.stats),
                }
            )
        aside.print(closing_line(finished.stats, pipeline.info), style="dim")


def _read_prompt(argument: str, raw: bool) -> str:
    text = read_stdin() if argument == "-" else decode(os.fsencode(argument), "the prompt")
    if argument == "-" and not raw:
        text = text.removesuffix("\n")  # the one that `echo` and editors add; in a raw prompt it has a meaning
    if not text:
        raise MonolaneError("the prompt is empty")
    return text
