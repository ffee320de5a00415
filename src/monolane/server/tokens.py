"""`/tokenize`, `/detokenize` and `/tokenizer_info`, in vLLM's shapes."""

from typing import Annotated, Any

from pydantic import Field, SkipValidation

from monolane.errors import RequestError
from monolane.llm.pipeline import Pipeline
from monolane.server.dialects import chat
from monolane.server.dialects.body import Shape, read_fields, required, validated
from monolane.server.dialects.protocol import Json
from monolane.server.failures import FieldError
from monolane.server.spool import spooled
from monolane.text.controls import valid_text
from monolane.text.tokenizer import Tokenizer

# Not the model's context, since harnesses tokenise a whole document and then cut it into windows.
MAX_TEXT_CHARS = 4 << 20
MAX_TOKEN_IDS = 1 << 20


class TokenizeRequest(Shape):
    prompt: str | None = Field(default=None, description="Text, in which control tokens count as such")
    messages: list[Any] | None = Field(
        default=None, description="Or a conversation, with `tools` and the other fields of a chat completion"
    )
    add_special_tokens: bool = Field(default=True, description="Open `prompt` with the model's BOS token")
    return_token_strs: bool = False


class DetokenizeRequest(Shape):
    tokens: Annotated[list[int], SkipValidation]  # pydantic would build an error for each of a million bad ones


def tokenize(pipeline: Pipeline, raw: bytes) -> Json:
    """The ids that the model would get for this prompt or conversation."""
    tokenizer, body = _tokenizer(pipeline), validated(TokenizeRequest, read_fields(raw))
    if body.messages is not None:
        if body.prompt is not None:
            raise FieldError("messages", "cannot go with a prompt")
        ids = list(pipeline.prompt_ids(chat.conversation(raw, pipeline)))
    else:
        text = required(body.prompt, "prompt")
        if len(text) > MAX_TEXT_CHARS:
            raise FieldError("prompt", f"has {len(text)} characters, and the limit is {MAX_TEXT_CHARS}")
        ids = tokenizer.encode_shielded(valid_text(text))
        if body.add_special_tokens:
            ids = tokenizer.with_bos(ids)
    return {
        "count": len(ids),
        "max_model_len": pipeline.info.max_positions,
        "tokens": spooled(ids),
        "token_strs": spooled(map(tokenizer.backend.id_to_token, ids)) if body.return_token_strs else None,
    }


def detokenize(pipeline: Pipeline, raw: bytes) -> Json:
    tokenizer, ids = _tokenizer(pipeline), validated(DetokenizeRequest, read_fields(raw)).tokens
    if isinstance(ids, list) and len(ids) > MAX_TOKEN_IDS:
        raise FieldError("tokens", f"has {len(ids)} ids, and the limit is {MAX_TOKEN_IDS}")
    vocab = max(pipeline.info.vocab, len(tokenizer))
    if not isinstance(ids, list) or not all(type(each) is int and 0 <= each < vocab for each in ids):
        raise FieldError("tokens", f"must be a list of token ids from 0 to {vocab - 1}")
    # The tokenizer's own decoder, which also takes off the space that SentencePiece puts before a text.
    return {"prompt": tokenizer.backend.decode_batch([ids], skip_special_tokens=False)[0]}


def tokenizer_info(pipeline: Pipeline) -> Json:
    pretrained = _tokenizer(pipeline).pretrained
    return {
        "tokenizer_class": type(pretrained).__name__,
        **{name: getattr(pretrained, name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")},
        "model_max_length": pipeline.info.max_positions,
        "chat_template": pretrained.chat_template,
    }


def _tokenizer(pipeline: Pipeline) -> Tokenizer:
    if pipeline.tokenizer is None:
        raise RequestError("this model has no tokenizer files")
    return pipeline.tokenizer
