"""From a `vllm serve` line to the flags of `monolane serve`."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import typer

from monolane.checkpoint.jsonfile import read_object
from monolane.checkpoint.options import SAMPLING_DEFAULTS
from monolane.cli.config_file import read_config
from monolane.cli.options import json_object, whole_number
from monolane.cli.spelling import Line, Takes, Value
from monolane.cli.vllm_flags import (
    DRAFT_MODEL_METHODS,
    LOOKUP_METHODS,
    REFUSED,
    STORED_QUANTIZATIONS,
    TRANSLATED,
    UNNEEDED,
)
from monolane.errors import MonolaneError

_IGNORED = {usage.split()[0]: rule for rule in UNNEEDED for usage in rule.usages}
_REFUSED = {usage.split()[0]: rule for rule in REFUSED for usage in rule.usages}
_THEIRS = {
    usage.split()[0]: Takes.SEVERAL if usage.endswith("...") else Takes.ONE if " " in usage else Takes.NOTHING
    for usage in (*TRANSLATED, *(usage for rule in (*UNNEEDED, *REFUSED) for usage in rule.usages))
}


@dataclass(frozen=True)
class Translation:
    arguments: list[str]
    notes: list[str]  # on what was passed over


def translate_words(words: Sequence[str], ours: Mapping[str, Takes]) -> Translation:
    """A flag on the command line wins over the same one in the file of `--config`."""
    if any(word.startswith("--help=") for word in words):  # vLLM's way to ask for one group of flags
        words = ["--help"]
    known = _THEIRS | dict(ours) | {"--api-key": Takes.SEVERAL}  # so that a second key is not echoed as a stray word
    first = Line(known)
    first.read_words(words)
    if first.values.get("--help"):
        return Translation(["--help"], [])
    if first.unread:
        if (flag := first.unread[0]) in _THEIRS:
            raise typer.BadParameter("it needs a value", param_hint=flag)
        return Translation([flag], [])
    line = Line(known)
    if (config := first.values.get("--config")) is not None:
        line.read_settings(read_config(str(config)), str(config))
    line.read_words(words)
    if "--model" in first.values and line.positionals:
        raise MonolaneError(f"the model is named twice, by --model and as {line.positionals[0]}")
    if not line.positionals and "--model" not in line.values:
        line.take_positional_from_a_list()
    return _translate(line)


def translate_settings(settings: Mapping[str, Any], ours: Mapping[str, Takes]) -> Translation:
    line = Line(_THEIRS | dict(ours))
    line.read_settings(settings, "the application's args")
    return _translate(line)


def _translate(line: Line) -> Translation:
    models = line.positionals or ([str(line.values["--model"])] if "--model" in line.values else [])
    result = _Result(line.values, models)
    for flag, value in line.values.items():
        result.take(flag, value)
    if result.refused:
        raise MonolaneError(". ".join(_sentences("cannot take", result.refused)))
    for flag, base in result.bases.items():
        result.ours[flag] = json.dumps(base | json_object(flag, str(result.ours.get(flag, "{}"))))
    arguments = []
    for flag, value in result.ours.items():
        if isinstance(value, bool):
            arguments += [flag] * value
        else:
            arguments += [f"{flag}={each}" for each in (value if isinstance(value, list) else [value])]
    return Translation([*arguments, "--", *models], _sentences("Ignoring", result.ignored))


def _is_mtp(method: str) -> bool:
    """vLLM also has a name for each family's head, such as qwen3_next_mtp."""
    return re.fullmatch(r"(\w+_)?mtp", method) is not None


def _sentences(verb: str, flags_by_reason: Mapping[str, list[str]]) -> list[str]:
    return [f"{verb} {', '.join(flags)}: {reason}" for reason, flags in flags_by_reason.items()]


@dataclass
class _Result:
    given: Mapping[str, Value]
    models: Sequence[str]
    ours: dict[str, Value] = field(default_factory=dict)
    bases: dict[str, dict[str, Any]] = field(default_factory=dict)  # what lies beneath a JSON flag's own keys
    ignored: dict[str, list[str]] = field(default_factory=dict)  # flags, by the reason
    refused: dict[str, list[str]] = field(default_factory=dict)

    def take(self, flag: str, value: Value) -> None:
        converters: dict[str, Callable[[str], None]] = {
            "--generation-config": self._generation_config,
            "--kv-cache-memory-bytes": self._cache_bytes,
            "--quantization": self._quantization,
            "--rope-scaling": self._rope_scaling,
            "--rope-theta": self._rope_theta,
            "--speculative-config": self._speculation,
            "--tokenizer-revision": self._tokenizer_revision,
        }
        shown = flag.replace("--", "--no-", 1) if value is False else flag
        if flag in _IGNORED:
            self._ignore(shown, _IGNORED[flag].reason)
        elif flag in _REFUSED and (value is False or value in _REFUSED[flag].harmless):
            self._ignore(shown if value is False else f"{flag} {value}", "it changes nothing here")
        elif flag in _REFUSED:
            self._refuse(flag, _REFUSED[flag].reason)
        elif flag in converters:
            try:
                converters[flag](str(value))
            except ValueError:
                raise MonolaneError(f"{flag} takes a number, not {value!r}") from None
        elif flag == "--enable-prefix-caching":
            self.ours["--no-prefix-cache"] = not value
        elif flag == "--api-key" and isinstance(value, list) and len(value) != 1:
            self._refuse(f"{len(value)} API keys", "the server has one")
        elif flag not in ("--config", "--model"):
            self.ours[flag] = value

    def _ignore(self, what: str, reason: str) -> None:
        self.ignored.setdefault(reason, []).append(what)

    def _refuse(self, what: str, reason: str) -> None:
        self.refused.setdefault(reason, []).append(what)

    def _generation_config(self, source: str) -> None:
        """The sampling defaults: "auto" is the checkpoint's, "vllm" is none, and anything else is a folder's."""
        if source != "auto":
            stored = {} if source == "vllm" else read_object(Path(source) / "generation_config.json")
            keys = (*SAMPLING_DEFAULTS, "max_new_tokens")
            self.bases["--override-generation-config"] = {"do_sample": None} | {key: stored.get(key) for key in keys}

    def _cache_bytes(self, size: str) -> None:
        self.ours["--kv-cache-gb"] = str(whole_number(size) / 1e9)

    def _quantization(self, method: str) -> None:
        if method in STORED_QUANTIZATIONS:
            self._ignore(f"--quantization {method}", "the checkpoint's config says how its weights are stored")
        else:
            self.ours["--quantization"] = method

    def _rope_scaling(self, text: str) -> None:
        self.bases.setdefault("--hf-overrides", {})["rope_scaling"] = json_object("--rope-scaling", text)

    def _rope_theta(self, base: str) -> None:
        self.bases.setdefault("--hf-overrides", {})["rope_theta"] = float(base)

    def _speculation(self, text: str) -> None:
        config = json_object("--speculative-config", text)
        config = {key: value for key, value in config.items() if value is not None}
        method, model = str(config.pop("method", "")), str(config.pop("model", ""))
        if not method and (model in LOOKUP_METHODS or _is_mtp(model)):  # vLLM takes a method's name for a model too
            method, model = model, ""
        what = f"--speculative-config with {method or 'no method'}"
        if method in LOOKUP_METHODS:
            self.ours["--speculate"] = "lookup"
            for key in sorted(config):
                self._ignore(f"--speculative-config.{key}", "the lookup chooses its own lengths")
        elif _is_mtp(method) and model not in ("", *self.models):
            self._refuse(what, f"an MTP head is read from the model's own checkpoint, and not from {model}")
        elif _is_mtp(method) or (method == "dspark" and model in ("", *self.models)):  # DeepSeek-V4 holds its DSpark
            self.ours["--speculate"] = "mtp"
            self._drafter_settings(config)
        elif method and method not in DRAFT_MODEL_METHODS:
            self._refuse(what, f"the methods here are mtp, {', '.join(DRAFT_MODEL_METHODS)} and ngram")
        elif not model:
            self._refuse(what, "its key `model` must name the drafter")
        else:
            self.ours["--draft-model"] = model
            if config.get("quantization") not in (None, *STORED_QUANTIZATIONS):
                self.ours["--draft-quantization"] = str(config.pop("quantization"))
            self._drafter_settings(config)

    def _drafter_settings(self, config: Mapping[str, Any]) -> None:
        for key, value in sorted(config.items()):
            if key == "num_speculative_tokens":
                self.ours["--draft-tokens"] = str(value)
            elif key == "subfolder" or (key == "revision" and value != "main"):
                self._refuse(f"--speculative-config.{key}", "download that drafter, and name its folder as the model")
            else:
                self._ignore(f"--speculative-config.{key}", "drafts are made and verified in one way, in the kernel")

    def _tokenizer_revision(self, revision: str) -> None:
        if revision != ("main" if "--tokenizer" in self.given else self.given.get("--revision", "main")):
            reason = "the model's tokenizer comes from --revision; download any other, and give --tokenizer its folder"
            self._refuse("--tokenizer-revision", reason)
