"""How a checkpoint stores its matrices, as far as its config tells."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self

from monolane.checkpoint.schemes import CONFIG_KEYS, Schemes, read_schemes
from monolane.errors import MonolaneError
from monolane.estimate.timing import Arithmetic
from monolane.weights.formats import MXFP4_BLOCK

_SCALE_BITS = 16  # some store 32, but only for blocks and whole rows, where it hardly counts
_ZERO_POINT_BITS = 4
_SKIP_KEYS = ("modules_to_not_convert", "ignore", "ignored_layers")


@dataclass(frozen=True)
class Storage:
    arithmetic: Arithmetic
    bits: float  # for each weight, with its share of the scales


PLAIN = Storage("plain", 16)
MXFP4_STORAGE = Storage("mxfp4", 4 + 8 / MXFP4_BLOCK)


@dataclass(frozen=True)
class Published:
    """Loading sees from the tensors which matrices were left alone. Without them, the config's list must do."""

    schemes: Schemes
    skipped: tuple[str, ...]

    @classmethod
    def read(cls, config: Mapping[str, Any], path: Path) -> Self | None:
        """None if the checkpoint is not quantised."""
        schemes = read_schemes(config, path)
        if schemes is None:
            return None
        settings = next(config[key] for key in CONFIG_KEYS if config.get(key))
        return cls(schemes, tuple(entry for key in _SKIP_KEYS for entry in _skip_list(settings, key, path)))

    def storage(self, module: str, columns: int) -> Storage | None:
        """For a matrix of a kind that gets quantised. None if this one was not."""
        if any(_covers(entry, module) for entry in self.skipped):
            return None
        if self.schemes.method == "mxfp4":
            return MXFP4_STORAGE
        scheme = self.schemes.of(module)
        if scheme is None:
            return None
        block = (scheme.block_rows or math.inf) * (scheme.block_columns or columns)
        scale_bits = _SCALE_BITS + _ZERO_POINT_BITS * scheme.zero_points
        return Storage(scheme.kind, scheme.format(columns).bits + scale_bits / block)


def _skip_list(settings: Mapping[str, Any], key: str, path: Path) -> list[str]:
    entries = settings.get(key) or []
    if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
        raise MonolaneError(f"{key} in {path} must be a list of names, not {entries!r}")
    for entry in entries:
        try:
            re.compile(entry[3:] if entry.startswith("re:") else "")
        except re.error as error:
            raise MonolaneError(f"{entry!r} of {key} in {path} is no valid pattern ({error})") from None
    return entries


def _covers(entry: str, module: str) -> bool:
    """An entry is a pattern, or whole pieces of a name, in which a star stands for anything."""
    if entry.startswith("re:"):  # without the tensors, a model beside a vision tower goes by its plain names
        return re.match(re.sub(r"language_model\\?\.", "", entry[3:]), module) is not None
    return fnmatchcase(f".{module}.", f"*.{entry.replace('language_model.', '').strip('.')}.*")
