"""The fields that every generating route takes, and the `Turn` that they make."""

import sys
from collections.abc import Mapping, Sequence
from typing import Annotated, Self

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, Strict

from monolane.llm.request import Chat, Completion, Turn
from monolane.sampling import SamplingParams
from monolane.server.dialects.body import Strings, read_fields, validated
from monolane.server.dialects.protocol import Json
from monolane.server.dialects.structure import Format, StructureFields
from monolane.server.dialects.unsupported import refuse_unsupported

_NO_LIMIT = -1  # as llama.cpp, Ollama and LM Studio write it
_FILL_CONTEXT = -2  # of the first two only; here it comes to the same
_RANDOM_SEED = -1  # as vLLM, llama.cpp and Ollama write it

_Biases = Annotated[
    dict[Annotated[int, Strict(False)], float],  # JSON's keys are strings
    BeforeValidator(lambda value: {} if value == [] else value),
]

_Predict = Annotated[int, AfterValidator(lambda limit: _NO_LIMIT if limit == _FILL_CONTEXT else limit)]


class Body(StructureFields):
    """Where a route's own API lacks one of these, it is an extension under another server's name."""

    stream: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: _Biases | None = None
    seed: int | None = None
    stop: Strings = Field(default_factory=list)
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    min_tokens: int = 0
    skip_special_tokens: bool = True
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    max_output_tokens: int | None = None
    n_predict: _Predict | None = None  # llama.cpp's
    num_predict: _Predict | None = None  # Ollama's
    cache_salt: str | None = Field(default=None, validation_alias=AliasChoices("cache_salt", "extra_key"))
    chat_template_kwargs: Json = Field(default_factory=dict)

    @classmethod
    def parse(cls, body: bytes) -> Self:
        fields = read_fields(body)
        if isinstance(options := fields.get("options"), dict):  # where Ollama's clients put the sampling options
            fields = options | {name: value for name, value in fields.items() if value is not None}
        refuse_unsupported(fields, cls.model_fields)
        return validated(cls, fields)

    def token_limit(self, default: int | None = None) -> int | None:
        """The least of the limits. `max_completion_tokens` is the newer name of `max_tokens`, and replaces it."""
        newest = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        given = [
            limit for limit in (newest, self.max_output_tokens, self.n_predict, self.num_predict) if limit is not None
        ]
        return min((limit for limit in given if limit != _NO_LIMIT), default=None) if given else default

    @property
    def max_answer_tokens(self) -> int | None:
        return self.token_limit()

    @property
    def budget_tokens(self) -> int | None:
        """The most that the model may reason."""
        return None

    def turn(
        self,
        input: Chat | Completion,
        *,
        formats: Mapping[str, Format | None],
        logprobs: int | None = None,
        n: int = 1,
        more_stops: Sequence[str] = (),
    ) -> Turn:
        """`SamplingParams` checks the values, for the library too."""
        params = SamplingParams(
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=sys.float_info.min if self.top_p == 0 else self.top_p,  # which leaves the likeliest token alone
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            seed=None if self.seed == _RANDOM_SEED else self.seed,
            logprobs=logprobs,
            max_tokens=self.max_answer_tokens,
            min_tokens=self.min_tokens,
            n=n,
            stop=[text for text in (*self.stop, *more_stops) if text],
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            skip_special_tokens=self.skip_special_tokens,
            structured_outputs=self.structure(formats),
        )
        return Turn(
            input=input, params=params, cache_salt=self.cache_salt or None, thinking_token_budget=self.budget_tokens
        )
