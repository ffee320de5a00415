"""What commands read and write. Results go to standard output, and all else to standard error."""

import codecs
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Console

from monolane.errors import MonolaneError

if TYPE_CHECKING:
    import torch

    from monolane.llm.pipeline import Pipeline
    from monolane.models.model import Stage

MAX_INPUT_BYTES = 16 << 20  # as for a request to the server; a pipe may never end
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)

aside = Console(stderr=True, soft_wrap=True, markup=False, highlight=False, emoji=False)


def complain(error: MonolaneError) -> None:
    aside.print("error: " + " ".join(str(error).splitlines()), style="red")


def print_json(record: Mapping[str, Any]) -> None:
    print(json.dumps(record), flush=True)


def dtype_name(dtype: "torch.dtype") -> str:
    return str(dtype).removeprefix("torch.")


def precision(pipeline: "Pipeline", stages: Sequence["Stage"] = ()) -> str:
    """The formats of the matrices that a pass reads: "int4-g128+bfloat16", say, where the head is not quantised.

    They are the model's, unless a drafter's stages are given.
    """
    plain = dtype_name(pipeline.engine.backend.dtype)
    formats = (
        stage.formats.get(role)
        for stage in (stages or pipeline.model.stages)[1:]  # a pass reads but one row of the embedding
        for role, parameter in stage.parameters.items()
        if parameter.columns is not None
    )
    return "+".join(dict.fromkeys(f"{each.kind}-g{each.group}" if each else plain for each in formats))


def kv_cache_dtype(pipeline: "Pipeline") -> str:
    return "fp8" if pipeline.checkpoint.fp8_cache else "auto"


def decode(data: bytes, source: str) -> str:
    """Text as editors and shells of any system write it: less its byte-order mark, and with plain line ends."""
    encoding = "utf-16" if data.startswith(_UTF16_MARKS) else "utf-8"
    try:
        return data.decode(encoding).removeprefix("\ufeff").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise MonolaneError(f"{source} is not valid {encoding.upper()} at byte {error.start}") from None


def read_stdin() -> str:
    source = "standard input"
    return "" if sys.stdin is None else decode(_bounded(sys.stdin.buffer.read, source), source)


def read_stdin_line() -> str | None:
    """None at the end of the input."""
    source = "a line of standard input"
    data = _bounded(sys.stdin.buffer.readline, source)
    if data.startswith(_UTF16_MARKS):  # its lines do not end at a byte, and only the first has the mark
        raise MonolaneError("standard input is UTF-16, but a chat reads UTF-8")
    return decode(data, source).removesuffix("\n") if data else None


def _bounded(read: Callable[[int], bytes], source: str) -> bytes:
    data = read(MAX_INPUT_BYTES + 1)
    if len(data) > MAX_INPUT_BYTES:
        raise MonolaneError(f"{source} is larger than the limit of {MAX_INPUT_BYTES >> 20} MiB")
    return data
