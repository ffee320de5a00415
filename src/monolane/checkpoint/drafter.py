"""A DFlash, DFlash 2 or DSpark drafter as it was published: its config, its tensors, and whether it fits a target."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self, get_args

import torch
from torch import Tensor

from monolane.checkpoint.draft_config import DraftConfig, read_draft_config
from monolane.checkpoint.files import TensorFiles, weight_files
from monolane.checkpoint.folder import Checkpoint
from monolane.checkpoint.hub import Snapshot, fetch_weights, list_tensors
from monolane.checkpoint.jsonfile import read_object
from monolane.checkpoint.location import locate_checkpoint
from monolane.checkpoint.methods import read_schemes
from monolane.checkpoint.options import CheckpointOptions, override_config
from monolane.checkpoint.published import QuantizedFiles
from monolane.checkpoint.random import RandomTensors
from monolane.checkpoint.schemes import Schemes
from monolane.checkpoint.source import TensorSource
from monolane.errors import MonolaneError
from monolane.progress import Progress, silent
from monolane.weights.formats import Format, Kind

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
_OFFSETS = "d2t"  # added to a row of a reduced head, each gives that row's token
_LOOKED_UP = (EMBEDDING, "_codebook", "markov_w1.weight")  # a token reads a few rows, so fewer bits gain no speed
# Only training reads these, or engines that shorten a block by a learned confidence.
_PASSED_OVER = ("t2d", "verifier_", "confidence_head.")
_RANDOM_SEED = 1  # the target's is 0, and the two have some names in common


@dataclass(frozen=True, kw_only=True, eq=False)
class DraftCheckpoint(DraftConfig):
    name: str
    folder: Path | None  # None for a bare config file
    random_weights: bool
    schemes: Schemes | None  # how the matrices were quantised before they were published
    quantization: Kind | None  # what they are quantised to while they load
    _snapshot: Snapshot | None = field(repr=False)  # if it is the Hub's
    _progress: Progress = field(repr=False)

    @classmethod
    def open(
        cls,
        name: str | Path,
        source: CheckpointOptions | None = None,
        *,
        quantization: Kind | None = None,
        random_weights: bool = False,
        progress: Progress = silent,
    ) -> Self:
        """Reads the config. `source` is the drafter's own: a target's revision and overrides mean nothing here."""
        if quantization not in (None, *get_args(Kind)):
            raise MonolaneError(f"draft_quantization must be one of {', '.join(get_args(Kind))}, not {quantization!r}")
        source = source or CheckpointOptions()
        path, snapshot = locate_checkpoint(name, source, random_weights)
        folder = path if path.is_dir() else None
        config_path = folder / "config.json" if folder else path
        settings = override_config(read_object(config_path), source.hf_overrides)
        described = read_draft_config(str(name), settings, config_path)
        schemes = read_schemes(settings, config_path)
        if schemes and quantization:
            raise MonolaneError(f"{name} is already quantised ({schemes.method}): load it without draft_quantization")
        return cls(
            **vars(described),
            name=str(name),
            folder=folder,
            random_weights=random_weights,
            schemes=schemes,
            quantization=quantization,
            _snapshot=snapshot,
            _progress=progress,
        )

    def for_another_process(self) -> Self:
        """A copy to pickle. It asks the Hub nothing, so the weights are fetched first."""
        self._fetch()
        return replace(self, folder=self.folder and self.folder.absolute(), _snapshot=None, _progress=silent)

    @property
    def has_embedding(self) -> bool:
        return self._listed is not None and EMBEDDING in self._listed.names

    @property
    def has_head(self) -> bool:
        return self._is_reduced or (self._listed is not None and HEAD in self._listed.names)

    @property
    def tensors(self) -> TensorSource:
        self._fetch()
        return self._listed or RandomTensors(torch.bfloat16, _RANDOM_SEED)

    @cached_property
    def token_ids(self) -> Tensor | None:
        """The target's token for each row of the drafter's head, on the host. None if row i is token i."""
        rows, vocab = torch.arange(self.draft_vocab, device="cpu"), self.config.vocab_size
        if self._files is None:
            return rows * vocab // self.draft_vocab if self._is_reduced else None
        if not self._is_reduced and _OFFSETS not in self._files.names:
            return None
        self._fetch()
        ids = rows + self._files.read(_OFFSETS, (), rows.device)
        if ids.min() < 0 or ids.max() >= vocab or len(ids.unique()) < len(ids):
            raise MonolaneError(f"tensor {_OFFSETS} of {self.name} must give each row its own token, below {vocab}")
        return ids if self._is_reduced or not ids.equal(rows) else None

    def format_of(self, name: str, shape: tuple[int, ...]) -> Format | None:
        """How the engine holds this tensor to multiply by it."""
        if len(shape) != 2 or name.endswith(_LOOKED_UP):
            return None
        if self.quantization:
            return Format.dividing(self.quantization, shape[1])
        if isinstance(self._listed, QuantizedFiles):
            return self._listed.format_of(name, shape)
        if self.schemes and name.startswith("layers."):  # random weights
            scheme = self.schemes.of(name.removesuffix(".weight"))
            return scheme.format(shape[1]) if scheme else None
        return None

    def check_against(self, target: Checkpoint) -> None:
        """Refuses a drafter that was not made for this target, or is not whole. No weights are fetched for it."""
        try:
            self._check_sizes(target)
        except MonolaneError as error:
            raise MonolaneError(f"the drafter {self.name} does not fit {target.name}: {error}") from None
        if self._files is None or self._listed is None:
            return
        try:
            self._check_tensors(self._files, self._listed)
        except MonolaneError as error:
            raise MonolaneError(f"the drafter {self.name} cannot be loaded: {error}") from None

    def _check_sizes(self, target: Checkpoint) -> None:
        for key, what in (("hidden_size", "width"), ("vocab_size", "vocabulary")):
            if (ours := getattr(self.config, key)) != (theirs := getattr(target.config, key)):
                raise MonolaneError(f"its {what} ({key}) is {ours}, and the model's is {theirs}")
        layers, vocab = target.config.num_hidden_layers, target.config.vocab_size
        if self.target_layers not in (None, layers):
            raise MonolaneError(f"its taps are for {self.target_layers} layers (num_target_layers), not {layers}")
        if self.mask_token >= vocab:
            raise MonolaneError(f"its mask token (mask_token_id) is {self.mask_token}, of only {vocab} tokens")

    def _check_tensors(self, files: TensorFiles, listed: TensorFiles | QuantizedFiles) -> None:
        shapes = self.shapes()
        if self.has_embedding:
            shapes[EMBEDDING] = (self.config.vocab_size, self.config.hidden_size)
        if self.has_head:
            shapes[HEAD] = (self.draft_vocab, self.config.hidden_size)
        for name, shape in shapes.items():
            # A table that is looked up must be stored plain.
            (files if name.endswith(_LOOKED_UP) else listed).check(name, shape)
        if self._is_reduced or _OFFSETS in files.names:
            files.check(_OFFSETS, (self.draft_vocab,), ("I64", "I32"))
        # Another tensor belongs to some variant, whose arithmetic would differ from ours.
        for name in sorted(listed.names - {*shapes, _OFFSETS}):
            if not name.startswith(_PASSED_OVER):
                raise MonolaneError(f"it has a tensor {name}, which a {self.kind} drafter has no use for")

    @property
    def _is_reduced(self) -> bool:
        return bool(self.draft_vocab < self.config.vocab_size)

    @cached_property
    def _files(self) -> TensorFiles | None:
        """Their names, types and shapes are known at once. Their values can be read only after `_fetch`."""
        return None if self.random_weights or self.folder is None else list_tensors(self.folder, self._snapshot)

    @cached_property
    def _listed(self) -> TensorFiles | QuantizedFiles | None:
        return QuantizedFiles(self._files, self.schemes) if self._files and self.schemes else self._files

    def _fetch(self) -> None:
        if self._snapshot and not self.random_weights:
            fetch_weights(self._snapshot, weight_files(self._snapshot.folder), self._progress)
