"""The flags that commands share, each declared once. Nothing here imports torch, so `--help` stays quick.

A command under `@grouped` takes a whole group as one parameter: `def serve(model: ModelName, engine: EngineFlags)`.
"""

import functools
import inspect
import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, is_dataclass
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Any

import typer

from monolane.checkpoint.options import CheckpointOptions
from monolane.errors import MonolaneError
from monolane.sampling import SamplingParams
from monolane.text.options import TextOptions

if TYPE_CHECKING:
    from monolane.backends import BackendOptions


def whole_number(text: str) -> int:
    """With vLLM's suffixes: 128k is 128,000, and 128K is 131,072. It raises a `ValueError`."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT])", text.strip())):
        return int(text)
    digits, suffix = match.groups()
    return int(Decimal(digits) * (1024 if suffix.isupper() else 1000) ** (1 + "kmgt".index(suffix.lower())))


def _context_length(text: str) -> int | None:
    try:
        return None if text.lower() in ("auto", "-1") else whole_number(text)
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a number of tokens, such as 32768 or 128k, or auto") from None


def panel(title: str) -> Callable[..., Any]:
    return lambda text, *names, **more: typer.Option(*names, help=text, rich_help_panel=title, **more)


_engine = panel("Engine")
_model = panel("Model")
_sampling = panel("Sampling")
_answer = panel("The answer")

ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="A name on the Hugging Face Hub, or a folder.")]
NoPrefixCache = Annotated[bool, _engine("Prefill every prompt anew, so runs repeat bit for bit.", "--no-prefix-cache")]
SystemPrompt = Annotated[str | None, typer.Option("--system", help="A system message to come first.")]
TemplateKwargs = Annotated[
    str | None,
    typer.Option("--chat-template-kwargs", metavar="JSON", help='For the chat template: {"enable_thinking": false}.'),
]
RandomWeights = Annotated[
    bool, typer.Option("--random-weights", help="Load no weights. MODEL may then be a config file or a shape's name.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, one object a line.")]


@dataclass(frozen=True, kw_only=True)
class EngineFlags:
    backend: Annotated[str, _engine("auto, cuda or hip (the kernel), torch, or sim (the kernel on the CPU).")] = "auto"
    dtype: Annotated[str, _engine("auto, bfloat16, float16 or float32.")] = "auto"
    max_model_len: Annotated[
        int | None,
        _engine("The most tokens in a prompt and its answer: 32768, 128k, auto.", metavar="N", parser=_context_length),
    ] = None
    kv_cache_gb: Annotated[float | None, _engine("The size of the KV pool, on each GPU.")] = None
    gpu_memory_utilization: Annotated[float | None, _engine("Or the share of each GPU's memory to take in all.")] = None
    kv_cache_dtype: Annotated[str | None, _engine("auto, or fp8: keep keys and values in 8 bits.")] = None
    quantization: Annotated[str | None, _engine("fp8, int4 or nvfp4: quantise 16-bit weights while they load.")] = None
    speculate: Annotated[
        str | None, _engine("auto, off, lookup or mtp: where drafts come from. The output is the same.")
    ] = None
    draft_model: Annotated[
        str | None, _engine("A DFlash, DFlash 2 or DSpark drafter: a Hub name or a folder.", metavar="NAME")
    ] = None
    draft_quantization: Annotated[str | None, _engine("fp8, int4 or nvfp4: quantise the drafter as it loads.")] = None
    draft_tokens: Annotated[int | None, _engine("The most drafts in one pass.", metavar="N")] = None
    tensor_parallel_size: Annotated[
        int, _engine("1, 2, 4 or 8: shard the model over this many GPUs.", "--tensor-parallel-size", "-tp")
    ] = 1
    performance_mode: Annotated[
        str | None, _engine("balanced, interactivity, or throughput: batch more than 8 requests in PyTorch.")
    ] = None
    prefill_dtype: Annotated[str | None, _engine("auto, or fp8: FP8 activations on FP8 weights in prefill.")] = None
    table_memory: Annotated[str | None, _engine("auto, gpu or host: where a model's n-gram table goes.")] = None

    def options(self, **defaults: Any) -> "BackendOptions":
        """A flag that is unset takes the command's default, or else the library's."""
        from monolane.backends import BackendOptions

        return BackendOptions(**defaults | {name: value for name, value in asdict(self).items() if value is not None})

    def follow_under_torchrun(self) -> None:
        """Only rank 0 returns, so that it alone runs the command. Elsewhere, torch is not imported yet."""
        if self.tensor_parallel_size != 1 and "RANK" in os.environ:
            from monolane.backends import follow_under_torchrun

            follow_under_torchrun(self.options())


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    revision: Annotated[str | None, _model("A branch, a tag or a commit on the Hub.")] = None
    download_dir: Annotated[str | None, _model("In place of the Hub's usual cache.", metavar="FOLDER")] = None
    tokenizer: Annotated[str | None, _model("Another tokenizer: a Hub name or a folder.", metavar="NAME")] = None
    hf_overrides: Annotated[str | None, _model("Merged into config.json.", metavar="JSON")] = None
    override_generation_config: Annotated[
        str | None, _model('The defaults for sampling: {"temperature": 0.6}.', metavar="JSON")
    ] = None
    chat_template: Annotated[str | None, _model("A Jinja file, or the template itself.", metavar="FILE")] = None
    default_chat_template_kwargs: Annotated[
        str | None, _model("For the chat template, where a request does not set them.", metavar="JSON")
    ] = None

    def checkpoint_options(self) -> CheckpointOptions:
        return CheckpointOptions(
            revision=self.revision,
            download_dir=self.download_dir,
            tokenizer=self.tokenizer,
            hf_overrides=json_object("--hf-overrides", self.hf_overrides),
            generation_overrides=json_object("--override-generation-config", self.override_generation_config),
        )

    def text_options(self) -> TextOptions:
        """The template's file is read now, so that a bad one is found before a download, and replicas need no copy."""
        return TextOptions(
            chat_template=TextOptions(chat_template=self.chat_template).template_source(),
            default_template_kwargs=json_object("--default-chat-template-kwargs", self.default_chat_template_kwargs),
        )


@dataclass(frozen=True, kw_only=True)
class SamplingFlags:
    temperature: Annotated[float | None, _sampling("0 is greedy.")] = None
    top_k: Annotated[int | None, _sampling("Keep this many of the likeliest tokens; 0 keeps all.")] = None
    top_p: Annotated[float | None, _sampling("Keep the likeliest tokens that hold this much probability.")] = None
    min_p: Annotated[float | None, _sampling("Keep tokens at least this likely, relative to the likeliest.")] = None
    repetition_penalty: Annotated[float | None, _sampling("On tokens of the prompt and the answer; 1 is off.")] = None
    presence_penalty: Annotated[float | None, _sampling("Taken once from each token in the answer.")] = None
    frequency_penalty: Annotated[float | None, _sampling("Taken for each time a token is in the answer.")] = None
    logit_bias: Annotated[str | None, _sampling('Added to logits, by token id: {"42": -5}.', metavar="JSON")] = None
    seed: Annotated[int | None, _sampling("Makes sampling repeatable.")] = None

    def params(self, **more: Any) -> SamplingParams:
        try:
            bias = {int(token): value for token, value in json_object("--logit-bias", self.logit_bias).items()}
        except ValueError:
            raise MonolaneError("the keys of --logit-bias must be token ids") from None
        return SamplingParams(**{**asdict(self), "logit_bias": bias or None, **more})


@dataclass(frozen=True, kw_only=True)
class AnswerFlags:
    max_tokens: Annotated[int | None, _answer("The longest answer. Unset, it may fill the context.")] = None
    min_tokens: Annotated[int, _answer("Do not end the answer before this many tokens.")] = 0
    stop: Annotated[list[str] | None, _answer("End the answer before this text. May be repeated.")] = None
    stop_token_ids: Annotated[str | None, _answer("End the answer at one of these.", metavar="ID,ID")] = None
    ignore_eos: Annotated[bool, _answer("Go on past the model's own end of text.", "--ignore-eos")] = False
    skip_special_tokens: Annotated[bool, _answer("Leave control tokens out of the text.")] = True
    structured_outputs: Annotated[
        str | None,
        _answer('A json, regex, choice or grammar to obey: {"choice": ["a", "b"]}.', metavar="JSON"),
    ] = None

    def params(self, sampling: SamplingFlags, **more: Any) -> SamplingParams:
        ids = None if self.stop_token_ids is None else integers("--stop-token-ids", self.stop_token_ids)
        structure = json_object("--structured-outputs", self.structured_outputs) or None
        parsed = {"stop": self.stop or None, "stop_token_ids": ids, "structured_outputs": structure}
        return sampling.params(**asdict(self) | parsed | more)


def json_object(flag: str, text: str | None) -> dict[str, Any]:
    try:
        value = {} if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise MonolaneError(f"{flag} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise MonolaneError(f"{flag} must be a JSON object")
    return value


def integers(flag: str, text: str) -> Sequence[int]:
    try:
        return [int(piece) for piece in text.split(",")]
    except ValueError:
        raise MonolaneError(f"{flag} takes whole numbers with commas between them, not {text!r}") from None


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of each dataclass parameter as flags, and hands the command the dataclass."""
    parameters = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {p.name: p.annotation for p in parameters if is_dataclass(p.annotation)}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flat = [p for p in parameters if p.name not in groups] + [p for group in fields.values() for p in group.values()]

    @functools.wraps(command)
    def regroup(**values: Any) -> None:
        built = {name: group(**{field: values.pop(field) for field in fields[name]}) for name, group in groups.items()}
        for group in built.values():
            if isinstance(group, EngineFlags):
                group.follow_under_torchrun()
        command(**values, **built)

    regroup.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])  # type: ignore[attr-defined]
    regroup.__annotations__ = {p.name: p.annotation for p in flat}
    return regroup
