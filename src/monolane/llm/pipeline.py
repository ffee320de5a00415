"""A loaded model that takes turns: what the library, the command line, the benchmarks and the server share."""

import contextlib
import dataclasses
import hashlib
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from monolane.backends import BackendOptions, follow_under_torchrun, open_backend, refuse_before_download
from monolane.checkpoint.drafter import DraftCheckpoint
from monolane.checkpoint.folder import Checkpoint
from monolane.checkpoint.options import CheckpointOptions
from monolane.engine import Engine, Request
from monolane.engine.checks import check_request
from monolane.errors import ContextOverflowError, MonolaneError, RequestError
from monolane.llm.budget import ThinkingBudget
from monolane.llm.generation import Generation
from monolane.llm.meter import Meter
from monolane.llm.prompts import Prompt, Prompts
from monolane.llm.request import Chat, Completion, Turn
from monolane.models import describe
from monolane.models.model import WHOLE, Model, Portion
from monolane.models.sharding import split
from monolane.progress import Progress, silent
from monolane.sampling import (
    BAN,
    MAX_STOP_IDS,
    Sampling,
    SamplingParams,
    StructuredOutputsParams,
    check_integer,
    resolve,
)
from monolane.text.answer import Answer
from monolane.text.grammar.compiler import Grammars
from monolane.text.grammar.structure import Structure
from monolane.text.harmony.parser import HarmonyParser
from monolane.text.harmony.tokens import corrected_eos_ids, speaks_harmony
from monolane.text.options import TextOptions
from monolane.text.parser import Parser, TagParser, Thinking
from monolane.text.tokenizer import Tokenizer


def open_checkpoints(
    model: str | Path,
    options: BackendOptions,
    *,
    random_weights: bool,
    progress: Progress,
    source: CheckpointOptions | None = None,
) -> tuple[Checkpoint, DraftCheckpoint | None]:
    """The model's and its drafter's. What their configs and listings show to be wrong is refused before a download."""
    follow_under_torchrun(options)
    checkpoint = Checkpoint.open(model, source, random_weights=random_weights, progress=progress)
    if options.quantization is not None:
        checkpoint = checkpoint.quantized(options.quantization)
    if options.kv_cache_dtype == "fp8":
        checkpoint = checkpoint.with_fp8_cache()
    draft = None
    if options.draft_model is not None:
        describe(dataclasses.replace(checkpoint, random_weights=True))  # a model that cannot run is refused as that
        draft = DraftCheckpoint.open(
            options.draft_model,
            CheckpointOptions(download_dir=source.download_dir if source else None),
            quantization=options.draft_quantization,
            random_weights=random_weights,
            progress=progress,
        )
    refuse_before_download(checkpoint, options, draft=draft)
    return checkpoint, draft


class Pipeline:
    """Any thread may call it."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        model: Model,
        engine: Engine,
        tokenizer: Tokenizer | None,
        text: TextOptions | None = None,
        draft: DraftCheckpoint | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self.draft = draft
        self.model = model
        self.engine = engine
        self.tokenizer = tokenizer
        self.info = engine.backend.info
        timed = split(model, 1) if model.portion.rank_of else model
        self._bytes_at = lambda position: timed.shards * timed.bytes_per_token(engine.backend.dtype, position)
        self._prompts = Prompts(tokenizer, self.info.max_positions, text)
        self._harmony = tokenizer is not None and speaks_harmony(tokenizer)
        eos_ids = checkpoint.eos_ids
        if tokenizer is not None:
            eos_ids = corrected_eos_ids(tokenizer, eos_ids | tokenizer.eos_ids)
        self.eos_ids = frozenset(token_id for token_id in eos_ids if 0 <= token_id < self.info.vocab)
        self._grammars = None if tokenizer is None else Grammars(tokenizer, self.info.vocab, self.eos_ids)
        used = self.info.vocab if tokenizer is None else tokenizer.vocab_limit(self.eos_ids)
        self._vocab_limit = used if used < self.info.vocab else None

    @classmethod
    def open(
        cls,
        model: str | Path,
        options: BackendOptions,
        *,
        source: CheckpointOptions | None = None,
        text: TextOptions | None = None,
        max_num_seqs: int | None = None,
        prefix_cache: bool = True,
        random_weights: bool = False,
        portion: Portion = WHOLE,
        progress: Progress = silent,
    ) -> "Pipeline":
        check_integer("max_num_seqs", max_num_seqs, 1)
        checkpoint, draft = open_checkpoints(
            model, options, random_weights=random_weights, progress=progress, source=source
        )
        assert random_weights or portion == WHOLE
        described = dataclasses.replace(describe(checkpoint), portion=portion)
        tokenizer = Tokenizer.open(checkpoint.tokenizer_folder, text)
        backend = open_backend(checkpoint, described, options, progress, draft=draft)
        engine = Engine(backend, prefix_cache=prefix_cache, max_running=max_num_seqs)
        try:
            return cls(checkpoint, described, engine, tokenizer, text, draft)
        except BaseException:
            engine.close()
            raise

    def warm(self) -> None:
        """Does now what the first chat and the first structured answer would otherwise wait for."""
        with contextlib.suppress(RequestError):  # a request that needs what is missing gets the error
            self._prompts.build(Chat(messages=[{"role": "user", "content": "Hello"}]))
        if self._grammars:
            with contextlib.suppress(MonolaneError):
                self._grammars.check(Structure(content=StructuredOutputsParams(json_object=True)))

    def prompt_ids(self, input: Chat | Completion, json_schema: Mapping[str, Any] | None = None) -> Sequence[int]:
        """Some formats show the model the schema that its answer is held to."""
        return self._prompts.build(input, json_schema).ids

    def count_tokens(self, input: Chat | Completion, json_schema: Mapping[str, Any] | None = None) -> int:
        """The prompt's length. For one far beyond the context, an estimate."""
        try:
            return len(self.prompt_ids(input, json_schema))
        except ContextOverflowError as error:
            return error.prompt_tokens

    def start(self, turn: Turn, wake: Callable[[], None] | None = None) -> Generation:
        """Submits the turn, and waits until any grammar has compiled. So whatever is refused raises here."""
        generation = self.submit(turn, wake)
        try:
            generation.compiled.result()
        except BaseException:
            generation.cancel()
            raise
        return generation

    def submit(self, turn: Turn, wake: Callable[[], None] | None = None) -> Generation:
        """Submits the turn while its grammar compiles, which `Generation.cancel` stops too.

        `wake` must be quick: the engine's thread calls it whenever there is something to poll.
        """
        start_s = time.perf_counter()
        prompt, request, structure = self._prepare(turn)
        answer, meter = self._answer(turn, prompt), Meter(self.info, self._bytes_at, len(prompt.ids), start_s)
        if structure and self._grammars:
            check_request(request, self.info)  # or it would be refused only once its grammar had compiled
            request = dataclasses.replace(request, constraint=self._grammars.constraint(structure))
        return Generation(self.engine, request, answer, meter, wake)

    def check(self, turn: Turn, *, compiling: bool = True) -> None:
        """Raises what `start` would refuse the turn for, but starts nothing."""
        prompt, request, structure = self._prepare(turn)
        self._answer(turn, prompt)
        check_request(request, self.info)
        if compiling and structure and self._grammars:
            self._grammars.check(structure)

    def close(self) -> None:
        self.engine.close()
        if self._grammars:
            self._grammars.close()

    def _prepare(self, turn: Turn) -> tuple[Prompt, Request, Structure | None]:
        params = turn.params
        if params.n != 1:
            raise RequestError("one generation has one answer, so n must be 1 here")
        sampling = resolve(params, self.checkpoint.generation, self.info.vocab)
        sampling = dataclasses.replace(sampling, vocab_limit=self._vocab_limit)
        limits = [int(limit) for limit in (params.max_tokens, self.checkpoint.max_new_tokens) if limit is not None]
        content = turn.content
        prompt = self._prompts.build(turn.input, content.json_schema if content else None)
        structure = self._structure(content, prompt)
        request = Request(
            prompt=prompt.ids,
            sampling=_without(prompt.calls.banned_ids, sampling),
            max_tokens=min(limits, default=None),
            # Nothing can follow a complete structure, so its end stops the answer even with `ignore_eos`.
            stop_ids=self._stop_ids(params, prompt, at_eos=structure is not None or not params.ignore_eos),
            min_tokens=int(params.min_tokens),
            budget=self._budget(turn, prompt),
            cache_salt=_digest(turn.cache_salt),
            prompt_logprobs=turn.prompt_logprobs,
            forced=turn.forced,
            speculate=turn.speculate,
            dictated_acceptance=turn.dictated_acceptance,
        )
        return prompt, request, structure

    def _stop_ids(self, params: SamplingParams, prompt: Prompt, *, at_eos: bool) -> frozenset[int]:
        ids = frozenset(map(int, params.stop_token_ids or ()))
        if at_eos:
            ids |= self.eos_ids | prompt.end_ids
        if len(ids) > MAX_STOP_IDS:
            raise RequestError(f"stop_token_ids and the model's own make {len(ids)}, but the limit is {MAX_STOP_IDS}")
        return ids

    def _structure(self, content: StructuredOutputsParams | None, prompt: Prompt) -> Structure | None:
        calls = prompt.calls
        if content is None and not calls.required:
            return Structure(thinking=prompt.thinking) if calls.forbidden and self._harmony else None
        if self._grammars is None:
            raise RequestError("this model has no tokenizer files, which a structured answer needs")
        if prompt.begun and not calls.required:
            raise RequestError("a schema or grammar holds a whole answer, so it cannot continue an assistant's message")
        return Structure(
            thinking=prompt.thinking,
            content=None if calls.required else content,
            call_format=calls.format,
            tools=calls.tools,
            single_call=calls.single,
        )

    def _budget(self, turn: Turn, prompt: Prompt) -> ThinkingBudget | None:
        if turn.thinking_token_budget is None or prompt.thinking is Thinking.OVER or self.tokenizer is None:
            return None
        return ThinkingBudget(
            self.tokenizer, self._parser(self.tokenizer, turn, prompt), int(turn.thinking_token_budget)
        )

    def _answer(self, turn: Turn, prompt: Prompt) -> Answer | None:
        params = turn.params
        if self.tokenizer is None and not params.stop_strings:
            return None
        tokenizer = self._prompts.tokenizer_for("a stop string")
        return Answer(
            tokenizer,
            self._parser(tokenizer, turn, prompt),
            params.stop_strings,
            min_tokens=int(params.min_tokens),
            skip_special_tokens=params.skip_special_tokens,
        )

    def _parser(self, tokenizer: Tokenizer, turn: Turn, prompt: Prompt) -> Parser:
        ids, calls = tokenizer.controls.ids, prompt.calls
        if self._harmony and isinstance(turn.input, Chat):
            return HarmonyParser(ids, prompt.thinking, calls.tools, single_call=calls.single)
        return TagParser(ids, prompt.thinking, calls.format, calls.tools, single_call=calls.single)


def _without(banned_ids: frozenset[int], sampling: Sampling) -> Sampling:
    """A bias bans a token at no cost, where a grammar would need a mask per token."""
    if not banned_ids:
        return sampling
    return dataclasses.replace(sampling, logit_bias={**sampling.logit_bias, **dict.fromkeys(banned_ids, BAN)})


def _digest(salt: str | None) -> bytes:
    """The prefix cache keeps a salt for as long as its pages, and a client's may be of any length."""
    return b"" if salt is None else hashlib.sha256(salt.encode(errors="surrogatepass")).digest()
