"""Tensors from safetensors files."""

import json
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from os.path import lexists
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from monolane.checkpoint.jsonfile import read_object, refuse_broken_link, refuse_lfs_pointer
from monolane.checkpoint.names import EXPERT_TABLE
from monolane.checkpoint.source import AS_STORED, Band, row_slices
from monolane.errors import MonolaneError
from monolane.weights.codes import SLAB_BYTES

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_INTEGERS = {"I64": torch.int64, "I32": torch.int32}
_CODES = {"F8_E4M3": torch.float8_e4m3fn, "U8": torch.uint8}
_LENGTH_BYTES = 8  # a file starts with the length of its JSON header
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit

Header = Mapping[str, tuple[str, tuple[int, ...]]]
"""The type and the shape of each tensor in one file."""


def weight_files(folder: Path) -> list[str]:
    """The names of the files that hold the weights."""
    return sorted(set(weight_map(folder).values())) or [SINGLE_FILE]


def weight_map(folder: Path) -> dict[str, str]:
    """The index: each tensor's file. It is empty where there is a single file, which wins as in transformers."""
    if (folder / SINGLE_FILE).exists() or not lexists(folder / INDEX_FILE):
        return {}
    shards = read_object(folder / INDEX_FILE).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise MonolaneError(f"{folder / INDEX_FILE} has no weight_map")
    for shard in shards.values():
        if not isinstance(shard, str) or Path(shard).name != shard or not shard.endswith(".safetensors"):
            raise MonolaneError(f"{folder / INDEX_FILE} names {shard!r}, which is not a safetensors file beside it")
    return shards


def read_header(path: Path) -> Header:
    with _open(path) as file:
        tensors = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is no mapping)
        return {name: (tensor.get_dtype(), tuple(tensor.get_shape())) for name, tensor in tensors.items()}


@dataclass(frozen=True)
class _Entry:
    path: Path
    dtype: str
    shape: tuple[int, ...]


class TensorFiles:
    """A `TensorSource`. A file is mapped only while it is read, so a finished load holds none of it."""

    def __init__(
        self,
        paths: Sequence[Path],
        index: Mapping[str, str] | None = None,
        header_of: Callable[[Path], Header] = read_header,
    ) -> None:
        """Where several files hold a tensor, as after one shard was patched, the `index` says which one counts."""
        self._folder = paths[0].parent
        self._entries: dict[str, _Entry] = {}
        self._open: Callable[[Path], safe_open] = _open
        holders: dict[str, list[_Entry]] = {}
        for path in paths:
            for name, (dtype, shape) in header_of(path).items():
                holders.setdefault(name, []).append(_Entry(path, dtype, shape))
        self._undecided: dict[str, list[_Entry]] = {}  # refused when asked for: the model may not need them
        for name, entries in holders.items():
            entries = [entry for entry in entries if index and entry.path.name == index.get(name)] or entries
            self._entries[name] = entries[0]
            if len(entries) > 1:
                self._undecided[name] = entries
        self.names = dict.fromkeys(self._entries).keys()

    def pass_over(self, names: Collection[str]) -> None:
        """Takes them out of `names`, so that the model need not have a use for them. They can still be read."""
        self.names = dict.fromkeys(name for name in self.names if name not in names).keys()

    @property
    def dtype(self) -> torch.dtype:
        """The type of most plain weights, scales aside. The config's word for it is often out of date."""
        values: Counter[str] = Counter()
        for name, entry in self._entries.items():
            if name.endswith(".weight"):
                values[entry.dtype] += math.prod(entry.shape)
        return _DTYPES[max(_DTYPES, key=values.__getitem__)]

    def type_of(self, name: str) -> str:
        """As safetensors spells it."""
        return self._entry(name).dtype

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self._entry(name).shape

    def check(self, name: str, shape: tuple[int, ...], types: Collection[str] = ()) -> None:
        usual = _INTEGERS if name.endswith(EXPERT_TABLE) else _DTYPES
        if name.startswith(AS_STORED):
            name, usual = name.removeprefix(AS_STORED), _DTYPES | _CODES
        entry, types = self._entry(name), types or usual
        if entry.dtype not in types:
            raise MonolaneError(
                f"tensor {name} is stored as {entry.dtype}, but the config implies {' or '.join(types)}"
            )
        if entry.shape != shape:
            raise MonolaneError(f"tensor {name} has shape {list(entry.shape)}, but the config implies {list(shape)}")

    def slabs(
        self, name: str, shape: tuple[int, ...], device: torch.device, band: Band | None = None
    ) -> Iterator[torch.Tensor]:
        self.check(name, shape)
        name = name.removeprefix(AS_STORED)
        entry = self._entries[name]
        step = max(1, SLAB_BYTES // (math.prod(shape[1:]) * (_DTYPES | _INTEGERS | _CODES)[entry.dtype].itemsize))
        tensor = self._open(entry.path).get_slice(name)
        for rows in row_slices(shape[0], step, band):
            yield tensor[rows].to(device)

    def read(self, name: str, window: tuple[slice, ...], device: torch.device) -> torch.Tensor:
        """A slice of each leading axis of a tensor of any type."""
        file = self._open(self._entry(name).path)
        values: torch.Tensor = file.get_slice(name)[window] if window else file.get_tensor(name)
        return values.to(device)

    def equal(self, first: str, second: str, shape: tuple[int, ...]) -> bool:
        """Whether two tensors of this shape have the same type and values."""
        pairs = zip(*(self.slabs(name, shape, torch.device("cpu")) for name in (first, second)), strict=True)
        return self._entries[first].dtype == self._entries[second].dtype and all(torch.equal(*pair) for pair in pairs)

    @contextmanager
    def kept_open(self) -> Iterator[None]:
        """For a run of small reads. Opening a file parses a header that may list thousands of experts."""
        self._open = cache(_open)
        try:
            yield
        finally:
            self._open = _open  # a file is unmapped once nothing refers to it

    def _entry(self, name: str) -> _Entry:
        if name not in self._entries:
            raise MonolaneError(f"tensor {name} is missing from the checkpoint in {self._folder}")
        if name in self._undecided:
            one, other, *_ = (entry.path for entry in self._undecided[name])
            raise MonolaneError(f"tensor {name} is in both {one} and {other}, and the index names neither for it")
        return self._entries[name]


def _open(path: Path) -> safe_open:
    try:
        refuse_broken_link(path)
        with path.open("rb") as file:
            refuse_lfs_pointer(path, file.read(64))
        return safe_open(path, framework="pt")
    except FileNotFoundError as error:
        raise MonolaneError(f"{path} is missing (weights are read from safetensors files only)") from error
    except OSError as error:
        raise MonolaneError(f"cannot read {path}: {error.strerror or error}") from error
    except SafetensorError as error:
        cause = _truncation(path) or f"is truncated or not a safetensors file ({error})"
        raise MonolaneError(f"{path} {cause}") from error


def _truncation(path: Path) -> str | None:
    """Says where a file breaks off, if its header is whole. The library only says that something is wrong."""
    size_bytes = path.stat().st_size
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        header = file.read(min(header_bytes, _MAX_HEADER_BYTES))
    try:
        ends = sorted(
            (_LENGTH_BYTES + header_bytes + entry["data_offsets"][1], name)
            for name, entry in json.loads(header).items()
            if name != "__metadata__"
        )
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    cut = next((name for end, name in ends if end > size_bytes), None)
    return cut and f"is truncated in tensor {cut}: it has {size_bytes:,} bytes of {ends[-1][0]:,}"
