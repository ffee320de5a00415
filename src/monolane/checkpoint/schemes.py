"""How a published checkpoint's matrices are quantised, module by module, whichever tool wrote its config."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from monolane.weights.formats import GROUPS, SYMMETRIC_INT4, Coding, Format

LINEAR = "Linear"  # as a target, every matrix of the layers that no other target names
PATTERN = "re:"  # how a target or a skipped name starts if it is a regular expression
_NESTED = "model.language_model."  # in place of `model.`, beside a vision tower
_IN_A_LAYER = re.compile(r"(^|\.)layers\.|^mtp\.\d+\.(?!markov_head)")  # the second are DeepSeek-V4's draft layers

Packing = Literal["weight", "weight_packed", "awq", "gptq", "gptq_v2"]
"""The first two name a tensor of codes in the matrix's order. The others have a transposed `qweight`."""


@dataclass(frozen=True)
class Scheme:
    """One scale serves a block of the matrix. None stands for all its rows, or all its columns."""

    kind: Coding
    block_rows: int | None
    block_columns: int | None
    zero_points: bool = False
    packing: Packing = "weight"

    def format(self, columns: int, *, bf16_scales: bool = False) -> Format:
        """A scale that serves more than one of our groups is repeated in each."""
        if self.kind in ("mxfp4", "nvfp4") or not self.block_columns:
            return Format.dividing(self.kind, columns)
        if bf16_scales and self.kind == "int4" and self.block_columns == SYMMETRIC_INT4.group and not self.zero_points:
            return SYMMETRIC_INT4
        return Format(self.kind, min(self.block_columns, GROUPS[0]))


@dataclass(frozen=True)
class Schemes:
    method: str  # the config's `quant_method`. "mxfp4" has no targets: it is for gpt-oss's experts
    targets: Mapping[str, Scheme]  # by names, patterns and `LINEAR`. Of two patterns the earlier counts
    skipped: tuple[str, ...] = ()

    def of(self, module: str) -> Scheme | None:
        """How a quantised module is stored. Its name counts first, then a parent's, then a pattern."""
        return self._named(module) or self.targets.get(LINEAR)

    def expected(self, module: str, *, by_name: bool = False) -> Scheme | None:
        """As far as the config alone tells. Loading goes by the stored tensors, since a skip list may be incomplete."""
        if self.skips(module):
            return None
        if by_name or module == "lm_head":  # publishers nearly always leave it alone, and name it if they do not
            return self._named(module)
        return self.of(module) if _IN_A_LAYER.search(module) else None

    def skips(self, module: str) -> bool:
        """An entry is a pattern, or whole pieces of a name, in which a star stands for anything."""
        return any(
            re.match(entry.removeprefix(PATTERN), name)
            if entry.startswith(PATTERN)
            else fnmatchcase(f".{name}.", f"*.{entry.strip('.')}.*")
            for name in _spellings(module)
            for entry in self.skipped
        )

    def _named(self, module: str) -> Scheme | None:
        names = _spellings(module)
        for name in names:
            while name:
                if name in self.targets:
                    return self.targets[name]
                name = name.rpartition(".")[0]
        patterns = (target for target in self.targets if target.startswith(PATTERN))
        return next((self.targets[each] for each in patterns if any(re.match(each[3:], name) for name in names)), None)


def _spellings(module: str) -> list[str]:
    """A config may name a module with the vision tower's nesting or without. The first expert stands for a stack."""
    plain = module.removeprefix("language_model.").replace(_NESTED, "model.").replace(".*.", ".0.")
    return [plain, plain.replace("model.", _NESTED, 1), f"language_model.{plain}"]
