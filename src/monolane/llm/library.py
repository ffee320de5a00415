"""The library's one class."""

import copy
import gc
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, overload

import torch

from monolane.backends.options import (
    DEFAULT_SPECULATION,
    BackendOptions,
    PerformanceMode,
    PrefillDtype,
    Quantization,
    Speculation,
    TableMemory,
)
from monolane.checkpoint.options import CheckpointOptions
from monolane.errors import MonolaneError, RequestError
from monolane.llm.bars import bars
from monolane.llm.batch import Batch
from monolane.llm.inputs import (
    Messages,
    Params,
    Prompt,
    Tools,
    chat_turn,
    is_chat_list,
    is_prompt_list,
    prompt_turn,
    with_params,
)
from monolane.llm.output import Delta, Output
from monolane.llm.pipeline import Pipeline
from monolane.llm.request import Turn
from monolane.llm.streams import Stream, async_stream, outputs
from monolane.progress import silent
from monolane.sampling import SamplingParams
from monolane.text.options import TextOptions


class LLM:
    """A loaded model, given by its name on the Hugging Face Hub or by its folder. Several threads may use it."""

    def __init__(
        self,
        model: str | Path,
        backend: str = "auto",
        dtype: str = "auto",
        max_model_len: int | None = None,
        *,
        kv_cache_gb: float | None = None,
        kv_cache_dtype: str = "auto",
        gpu_memory_utilization: float | None = None,
        max_num_seqs: int | None = None,
        quantization: Quantization | None = None,
        speculate: Speculation = DEFAULT_SPECULATION,
        draft_model: str | Path | None = None,
        draft_quantization: Quantization | None = None,
        draft_tokens: int | None = None,
        tensor_parallel_size: int = 1,
        performance_mode: PerformanceMode = "balanced",
        prefill_dtype: PrefillDtype = "auto",
        table_memory: TableMemory = "auto",
        prefix_cache: bool = True,
        enable_prefix_caching: bool = True,  # vLLM's name: either turns the cache off
        revision: str | None = None,
        tokenizer: str | Path | None = None,
        download_dir: str | Path | None = None,
        hf_overrides: Mapping[str, Any] | None = None,
        override_generation_config: Mapping[str, Any] | None = None,
        chat_template: str | Path | None = None,
        default_chat_template_kwargs: Mapping[str, Any] | None = None,
        random_weights: bool = False,
        progress: bool = False,
        trust_remote_code: bool = False,  # these two are in most programs written for vLLM, and change nothing here
        enforce_eager: bool = False,
    ) -> None:
        options = BackendOptions(
            backend=backend,
            dtype=dtype,
            max_model_len=None if max_model_len == -1 else max_model_len,  # vLLM's word for as much as fits
            kv_cache_gb=kv_cache_gb,
            kv_cache_dtype=kv_cache_dtype,
            gpu_memory_utilization=gpu_memory_utilization,
            quantization=quantization,
            speculate=speculate,
            draft_model=draft_model,
            draft_quantization=draft_quantization,
            draft_tokens=draft_tokens,
            tensor_parallel_size=tensor_parallel_size,
            performance_mode=performance_mode,
            prefill_dtype=prefill_dtype,
            table_memory=table_memory,
        )
        source = CheckpointOptions(
            revision=revision,
            tokenizer=tokenizer,
            download_dir=download_dir,
            hf_overrides=hf_overrides or {},
            generation_overrides=override_generation_config or {},
        )
        self._own_tokenizer: Any = None
        self._open: Pipeline | None = Pipeline.open(
            model,
            options,
            source=source,
            text=TextOptions(chat_template=chat_template, default_template_kwargs=default_chat_template_kwargs or {}),
            max_num_seqs=max_num_seqs,
            prefix_cache=prefix_cache and enable_prefix_caching is not False,
            random_weights=random_weights,
            progress=bars if progress else silent,
        )

    # To a type checker, a text is a sequence of texts too.
    @overload
    def generate(self, prompt: Prompt, sampling_params: SamplingParams | None = None) -> Output: ...  # type: ignore[overload-overlap]

    @overload
    def generate(self, prompt: Sequence[Prompt], sampling_params: Params = None) -> list[Output]: ...

    def generate(self, prompt: Any, sampling_params: Params = None) -> Output | list[Output]:
        """Continues a text, or token ids, as they are. A list of such prompts gives a list of results."""
        if not is_prompt_list(prompt):
            return outputs(self._batch([prompt_turn(prompt, sampling_params)]))[0]
        return outputs(self._batch([prompt_turn(*pair) for pair in with_params(prompt, sampling_params)]))

    @overload
    def chat(
        self,
        messages: Messages,
        sampling_params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Tools = None,
    ) -> Output: ...

    @overload
    def chat(
        self,
        messages: Sequence[Messages],
        sampling_params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Tools = None,
    ) -> list[Output]: ...

    def chat(
        self,
        messages: Any,
        sampling_params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Tools = None,
    ) -> Output | list[Output]:
        """Answers a conversation, or each of a list of them. Messages and tools have the shape of OpenAI's chat API."""
        if not is_chat_list(messages):
            return outputs(self._batch([chat_turn(messages, sampling_params, chat_template_kwargs, tools)]))[0]
        pairs = with_params(messages, sampling_params)
        return outputs(self._batch([chat_turn(*pair, chat_template_kwargs, tools) for pair in pairs]))

    def stream(self, prompt: Prompt, sampling_params: SamplingParams | None = None) -> Generator[Delta, None, None]:
        """`generate`, piece by piece. Bad input raises here. Leaving the loop, or `close()` on any thread, cancels."""
        return Stream(self._batch([prompt_turn(prompt, sampling_params)]))

    def stream_chat(
        self,
        messages: Messages,
        sampling_params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Tools = None,
    ) -> Generator[Delta, None, None]:
        """`chat`, piece by piece, as `stream` is."""
        return Stream(self._batch([chat_turn(messages, sampling_params, chat_template_kwargs, tools)]))

    def astream(self, prompt: Prompt, sampling_params: SamplingParams | None = None) -> AsyncGenerator[Delta, None]:
        """`stream` for asyncio. The work starts with the first step, which raises for bad input."""
        return async_stream(self._batch([prompt_turn(prompt, sampling_params)]))

    def astream_chat(
        self,
        messages: Messages,
        sampling_params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Tools = None,
    ) -> AsyncGenerator[Delta, None]:
        """`stream_chat` for asyncio, as `astream` is."""
        return async_stream(self._batch([chat_turn(messages, sampling_params, chat_template_kwargs, tools)]))

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers loads it. It is a copy, so padding or truncating changes no prompt."""
        if (tokenizer := self._pipeline.tokenizer) is None:
            raise RequestError("this model has no tokenizer files")
        if self._own_tokenizer is None:
            self._own_tokenizer = copy.deepcopy(tokenizer.pretrained)
        return self._own_tokenizer

    def close(self) -> None:
        """Ends any work under way and any other ranks, and frees the model's memory."""
        pipeline, self._open = self._open, None
        if pipeline is not None:
            pipeline.close()
            del pipeline
            gc.collect()  # the traceback of a failed request holds the weights in a cycle
            with suppress(RuntimeError):  # a lost GPU has been reported, and a second error would hide that one
                torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _pipeline(self) -> Pipeline:
        if self._open is None:
            raise MonolaneError("this LLM is closed")
        return self._open

    def _batch(self, turns: Sequence[Turn]) -> Batch:
        return Batch(lambda: self._pipeline, turns)  # a stream that outlives `close` must not keep the weights
