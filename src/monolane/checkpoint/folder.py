"""A checkpoint as it was published: its config, its generation defaults and its tensors."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from os.path import lexists
from pathlib import Path
from typing import Any, Self, get_args

import torch
from transformers import PreTrainedConfig

from monolane.checkpoint.balance import BalancedTensors
from monolane.checkpoint.cache_scales import CacheScales, stored_scales
from monolane.checkpoint.config import eos_ids_in, expert_count_key, has_text_part, parse_config, text_config
from monolane.checkpoint.files import TensorFiles, weight_files, weight_map
from monolane.checkpoint.hub import Snapshot, fetch_weights, list_tensors
from monolane.checkpoint.jsonfile import read_object
from monolane.checkpoint.lane_config import LANEFORMER
from monolane.checkpoint.lanes import LaneFiles
from monolane.checkpoint.location import locate_checkpoint, locate_tokenizer
from monolane.checkpoint.methods import read_schemes
from monolane.checkpoint.names import OuterNames, may_be_nested, outer_names
from monolane.checkpoint.offloadable import StoredTable, configured_coding, find_table, listed_coding, random_table
from monolane.checkpoint.options import CheckpointOptions, override_config, override_generation
from monolane.checkpoint.published import QuantizedFiles, blank_biases
from monolane.checkpoint.random import RandomTensors
from monolane.checkpoint.schemes import Schemes
from monolane.checkpoint.source import STACK, TensorSource
from monolane.checkpoint.stacks import StackedFiles
from monolane.errors import MonolaneError
from monolane.progress import Progress, silent
from monolane.weights.formats import MXFP4, Format, Kind


@dataclass(frozen=True, kw_only=True, eq=False)
class Checkpoint:
    name: str
    folder: Path | None  # None for a bare config file
    tokenizer_folder: Path | None  # the same, unless the user named another tokenizer
    config: PreTrainedConfig  # of the language model alone
    generation: Mapping[str, Any]  # generation_config.json, or nothing, with the user's overrides
    max_new_tokens: int | None = None  # the user's limit on every answer. The checkpoint's own is only a suggestion
    eos_ids: frozenset[int]
    random_weights: bool
    schemes: Schemes | None  # how the matrices were quantised before they were published
    quantization: Kind | None = None  # what the matrices are quantised to while they load
    fp8_cache: bool = False  # keys and values are kept in FP8
    _snapshot: Snapshot | None = field(repr=False)  # if it is the Hub's
    _progress: Progress = field(repr=False)

    @classmethod
    def open(
        cls,
        name: str | Path,
        source: CheckpointOptions | None = None,
        *,
        random_weights: bool = False,
        progress: Progress = silent,
    ) -> Self:
        """Reads all but the weights, which are fetched when first needed: by then the config has been accepted."""
        source = source or CheckpointOptions()
        path, snapshot = locate_checkpoint(name, source, random_weights)
        folder = path if path.is_dir() else None
        config_path = folder / "config.json" if folder else path
        settings = override_config(read_object(config_path), source.hf_overrides)
        generation_path = path / "generation_config.json"
        generation = read_object(generation_path) if lexists(generation_path) else {}
        generation = override_generation(generation, source.generation_overrides)
        eos_ids = eos_ids_in(settings, config_path) | eos_ids_in(generation, generation_path)
        config = parse_config(settings, config_path)
        if has_text_part(config):
            config = text_config(config, settings)
            eos_ids |= eos_ids_in(config.to_dict(), config_path)
        elif settings["model_type"] == "kimi_k25":
            eos_ids |= eos_ids_in(settings["text_config"], config_path)
        other_tokenizer = None if source.tokenizer == name else source.tokenizer
        return cls(
            name=str(name),
            folder=folder,
            tokenizer_folder=locate_tokenizer(other_tokenizer, source) if other_tokenizer else folder,
            config=config,
            generation=generation,
            max_new_tokens=source.generation_overrides.get("max_new_tokens"),
            # An id beyond the vocabulary can never be generated. Shrunken models often keep their parent's.
            eos_ids=frozenset(token for token in eos_ids if 0 <= token < getattr(config, "vocab_size", 0)),
            random_weights=random_weights,
            schemes=read_schemes(settings, config_path),
            _snapshot=snapshot,
            _progress=progress,
        )

    def quantized(self, kind: Kind) -> Self:
        """The same checkpoint with every matrix but the embedding and the small gates quantised as it loads."""
        if kind not in get_args(Kind):
            raise MonolaneError(f"quantization must be one of {', '.join(get_args(Kind))}, not {kind!r}")
        stored = {scheme.kind for scheme in self.schemes.targets.values()} if self.schemes else set()
        if kind != "int4" and self.schemes and (stored == {kind} or self.schemes.method == kind):
            return self  # in vLLM, the same word also names the format of a checkpoint that has it already
        if already := self.schemes.method if self.schemes and (stored or self._mxfp4) else self.quantization:
            raise MonolaneError(f"{self.name} is already quantised ({already}): load it without quantization={kind}")
        return replace(self, quantization=kind)

    def with_fp8_cache(self) -> Self:
        return replace(self, fp8_cache=True)

    def for_another_process(self) -> Self:
        """A copy to pickle, once the weights are on the disk. It reads no settings again and asks the Hub nothing."""
        return replace(self, folder=self.folder and self.folder.absolute(), _snapshot=None, _progress=silent)

    @property
    def needs_download(self) -> bool:
        """Whether reading the weights would first fetch some of them."""
        if not self._snapshot or self.random_weights or self.folder is None:
            return False
        return not all((self.folder / name).exists() for name in weight_files(self.folder))

    @cached_property
    def listed_names(self) -> Collection[str] | None:
        """Of the stored tensors, or None if the weights are random. No weights are fetched to tell."""
        if self.random_weights or self.folder is None:
            return None
        return weight_map(self.folder) or list_tensors(self.folder, self._snapshot).names

    @cached_property
    def names_on_the_hub(self) -> Collection[str]:
        """Those in a Hub model's index, if it has one. They are known before a download, and with random weights."""
        return weight_map(self._snapshot.folder) if self._snapshot else ()

    def format_of(self, name: str, shape: tuple[int, ...]) -> Format | None:
        """How the engine holds this tensor to multiply by it, unless its block wants it `plain`."""
        if len(shape) != 2 or not name.endswith(".weight"):
            return None
        if self.quantization:
            return Format.dividing(self.quantization, shape[1])
        if isinstance(self.files, QuantizedFiles | StackedFiles):
            return self.files.format_of(name, shape)
        return self._expected_format(name, shape)

    def _expected_format(self, name: str, shape: tuple[int, ...]) -> Format | None:
        """That which the config gives a matrix, and so that of random weights."""
        if self._mxfp4:
            return MXFP4 if STACK in name else None
        scheme = self.schemes.expected(name.removesuffix(".weight")) if self.schemes else None
        if scheme is None:
            return None
        # compressed-tensors stores scales in the model's type, and the other tools in FP16.
        bf16_scales = scheme.packing == "weight_packed" and self.stored_dtype == torch.bfloat16
        return scheme.format(shape[1], bf16_scales=bf16_scales)

    def offloadable_table(self, module: str, rows: int, columns: int, stated_type: object) -> StoredTable:
        """Before a download, the index tells its type. Many configs do not, so their `stated_type` counts last."""
        if self._stored:
            return find_table(self._stored[0], module, rows, columns)
        names = self.names_on_the_hub
        coding = listed_coding(names, module) if names else configured_coding(self.schemes, stated_type, module)
        return random_table(coding, module, rows, columns)

    def integers(self, name: str, otherwise: Sequence[int]) -> tuple[int, ...]:
        """A short list that follows from the config, unless the files have it too."""
        if not self._stored or name not in (files := self._stored[0]).names:
            return tuple(otherwise)
        files.check(name, (len(otherwise),), ("I64", "I32"))
        return tuple(files.read(name, (), torch.device("cpu")).tolist())

    @cached_property
    def has_cache_scales(self) -> bool:
        """Whether the files have scales for an FP8 KV cache, and the cache is one."""
        return bool(self.fp8_cache and self._stored and self._stored[1])

    @cached_property
    def _stored(self) -> tuple[TensorFiles, frozenset[str]] | None:
        """The files as they are, and the names of their scales for a KV cache."""
        if self.random_weights or self.folder is None:
            return None
        names = weight_files(self.folder)
        if self._snapshot:
            fetch_weights(self._snapshot, names, self._progress)
        files = TensorFiles([self.folder / name for name in names], weight_map(self.folder))
        return files, frozenset() if self.config.model_type == LANEFORMER else stored_scales(files)

    @cached_property
    def files(self) -> TensorFiles | QuantizedFiles | StackedFiles | LaneFiles | None:
        """The stored weights, or None if random ones stand in for them."""
        if self._stored is None:
            return None
        files, scales = self._stored
        files.pass_over({*blank_biases(files), *scales})
        if self.config.model_type == LANEFORMER:  # a tied table keeps the embedding's shape
            by_lane = self.config.lm_head_type == "vocab_parallel" and not self.config.tie_word_embeddings
            return LaneFiles(files, self.config.num_lanes, head_by_lane=by_lane)
        experts = getattr(self.config, expert_count_key(self.config), None)
        if type(experts) is int and hasattr(self.config, "num_experts_per_tok"):
            return StackedFiles(files, self.schemes, experts, gpt_oss=self.config.model_type == "gpt_oss")
        return QuantizedFiles(files, self.schemes) if self.schemes else files

    @cached_property
    def _outer_names(self) -> OuterNames:
        files = self.files if may_be_nested(self.config.model_type) else None
        return outer_names(self.config.model_type, files.names if files else ())

    @property
    def body(self) -> str:
        """How the names of the tensors start, the head's aside."""
        return self._outer_names.body

    @property
    def layers(self) -> str:
        """What comes before a layer's number in a name."""
        return f"{self.body}{self._outer_names.layers}."

    @property
    def tables(self) -> tuple[str, str]:
        """The names of the embedding's tensor and the head's. If they are tied, the files may lack either."""
        return f"{self.body}{self._outer_names.embedding}.weight", self._outer_names.head

    @cached_property
    def tensors(self) -> TensorSource:
        if self.files is None or self._stored is None:
            return RandomTensors(
                self.stored_dtype,
                format_of=self._expected_format,
                less_one=hasattr(self.config, "linear_num_value_heads"),
                experts=getattr(self.config, expert_count_key(self.config), 0),
            )
        source: TensorSource = self.files
        clamped = getattr(self.config, "swiglu_limit", None)  # then a neuron's up cannot be scaled
        if self.quantization in ("int4", "nvfp4") and not clamped:
            source = BalancedTensors(source, self.config.hidden_size)
        return CacheScales(source, *self._stored) if self.has_cache_scales else source

    @property
    def _mxfp4(self) -> bool:
        return self.schemes is not None and self.schemes.method == "mxfp4"

    @property
    def stored_dtype(self) -> torch.dtype:
        if self.files:
            return self.files.dtype
        return next((dtype for dtype in (torch.float16, torch.float32) if dtype == self.config.dtype), torch.bfloat16)
