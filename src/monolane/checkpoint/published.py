"""Matrices that were quantised before they were published. Codes, scales and zero points are only moved."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from monolane.checkpoint.files import TensorFiles
from monolane.checkpoint.schemes import Scheme, Schemes
from monolane.checkpoint.source import Band, row_slices
from monolane.errors import MonolaneError
from monolane.weights.codes import (
    MXFP4_NAN,
    SLAB_BYTES,
    Codes,
    Slab,
    e8m0_values,
    in_groups,
    int_scales,
    mxfp4_codes,
    nibbles,
    nvfp4_codes,
)
from monolane.weights.formats import Format

_SLAB_CODES = SLAB_BYTES // 4  # a code is copied a few times, a byte each, on its way to the matrix
_WORD_BITS = 32
_SLAB_ROWS = 8  # a slab has a multiple, so that it ends with a whole word of zero points
_FP8_NAN = 0x7F  # with either sign
_FP8_TYPE = "F8_E4M3"
_E4M3_SHIFT = 128  # times this, each of NVFP4's scales is a normal number of the E5M3 that holds it
_E8M0_TYPE = "F8_E8M0"  # a byte that is a power of two
_FLOAT_TYPES = ("BF16", "F16", "F32")
# Unless integers are packed in words.
_CODE_TYPES = {"fp8": (_FP8_TYPE,), "int8": ("I8",), "mxfp4": ("U8", "I8"), "nvfp4": ("U8",)}
_BLOCK_SCALE_TYPES = {"mxfp4": ("U8", _E8M0_TYPE), "nvfp4": (_FP8_TYPE,)}
_ORDERS = ("g_idx", "weight_g_idx")  # each column's group
# Scales of activations have no use here, and cache_scales.py reads the KV cache's itself. The shape is the config's.
_PASSED_OVER = frozenset(
    f"{what}_{role}"
    for what in ("input", "output", "activation", "q", "k", "v", "kv", "prob")
    for role in ("scale", "global_scale", "zero_point")
) | {"k_bias", "v_bias", "weight_shape"}


@dataclass(frozen=True)
class _Stored:
    """The tensors behind one quantised matrix."""

    scheme: Scheme
    codes: str
    scales: str
    zeros: str | None = None
    factor: str | None = None  # NVFP4's second scale
    order: str | None = None
    scale_type: str | None = None  # as safetensors spells it, unless the tensor is missing

    def format(self, columns: int) -> Format:
        return self.scheme.format(columns, bf16_scales=self.scale_type == "BF16")

    @property
    def transposed(self) -> bool:
        """Whether the tensors are [column, row]."""
        return self.scheme.packing not in ("weight", "weight_packed")

    @property
    def in_words(self) -> bool:
        return self.scheme.packing != "weight" and self.scheme.kind in ("int8", "int4")

    @property
    def bits(self) -> int:
        return self.scheme.format(1).bits


class QuantizedFiles:
    """A `TensorSource` over `TensorFiles`, in which a quantised matrix goes by the name that it had at 16 bits."""

    def __init__(self, files: TensorFiles, schemes: Schemes) -> None:
        self._files = files
        self._schemes = schemes
        self._matrices: dict[str, _Stored] = {}
        self._strays: dict[str, str] = {}  # codes that the config does not explain. The model may not need them
        self.dtype = files.dtype
        self.names = {name for name in files.names if name.rpartition(".")[2] not in _PASSED_OVER}
        for name in files.names:
            module, _, role = name.rpartition(".")
            in_bytes = role == "weight" and any(files.type_of(name) in types for types in _CODE_TYPES.values())
            if in_bytes or role in ("qweight", "weight_packed"):
                self._add(module, role)
        self.names |= self._matrices.keys()

    def format_of(self, name: str, shape: tuple[int, ...]) -> Format | None:
        return self._matrices[name].format(shape[-1]) if name in self._matrices else None

    def equal(self, first: str, second: str, shape: tuple[int, ...]) -> bool:
        return self._matrices.keys().isdisjoint((first, second)) and self._files.equal(first, second, shape)

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        if stray := self._strays.get(name):
            raise MonolaneError(f"tensor {stray} is not quantised as the config's {self._schemes.method} settings say")
        stored = self._matrices.get(name)
        if stored is None or len(shape) != 2:
            self._files.check(name, shape)
            return
        (rows, columns), scheme, check = shape, stored.scheme, self._files.check
        order = -1 if stored.transposed else 1
        row_words, column_words = (-(-count * stored.bits // _WORD_BITS) for count in shape)
        if not stored.in_words:
            check(stored.codes, (rows, columns * stored.bits // 8), _CODE_TYPES[scheme.kind])
        else:
            words = (row_words, columns) if scheme.packing == "awq" else (rows, column_words)
            check(stored.codes, words[::order], ("I32",))
        blocks = -(-rows // (scheme.block_rows or rows)), -(-columns // (scheme.block_columns or columns))
        if scheme.kind in _BLOCK_SCALE_TYPES:
            check(stored.scales, blocks, _BLOCK_SCALE_TYPES[scheme.kind])
        elif stored.transposed:
            check(stored.scales, blocks[::-1])
        else:
            self._check_loosely(stored.scales, blocks, (*_FLOAT_TYPES, _E8M0_TYPE))
        if stored.zeros:
            check(stored.zeros, (row_words, blocks[1])[::order], ("I32",))
        if stored.factor:
            self._check_loosely(stored.factor, (1, 1))
        if stored.order:
            check(stored.order, (columns,), ("I32", "I64"))

    def slabs(
        self, name: str, shape: tuple[int, ...], device: torch.device, band: Band | None = None
    ) -> Iterator[Slab]:
        self.check(name, shape)
        if name not in self._matrices:
            yield from self._files.slabs(name, shape, device, band)
            return
        stored = self._matrices[name]
        if stored.order:
            self._refuse_reordering(stored.order, stored.scheme.block_columns or shape[1])
        step = max(1, _SLAB_CODES // (shape[1] * _SLAB_ROWS)) * _SLAB_ROWS
        for rows in row_slices(shape[0], step, band):
            yield self._read(stored, rows, shape, device)

    def _add(self, module: str, role: str) -> None:
        """Takes note of the matrix that has these codes, and takes its tensors out of `names`."""
        codes, scheme, present = f"{module}.{role}", self._schemes.of(module), self._files.names
        if scheme is None or role != (scheme.packing if scheme.packing.startswith("weight") else "qweight"):
            self._strays[f"{module}.weight"] = codes
            self.names.add(f"{module}.weight")
            return
        if role == "qweight":
            # Symmetric codes are centred whatever `qzeros` holds, and tools disagree on what it should hold.
            stored = _Stored(scheme, codes, f"{module}.scales", f"{module}.qzeros" if scheme.zero_points else None)
            self.names.discard(f"{module}.qzeros")
        else:
            scales = f"{module}.weight_scale"
            # Despite its name, the inverse is multiplied by too. Tools use both names.
            usual = self._schemes.method == scheme.kind == "fp8" and (scheme.block_columns or scales not in present)
            if usual or (scales not in present and f"{scales}_inv" in present):
                scales += "_inv"
            if f"{module}.scale" in present and scales not in present:  # DeepSeek's own name
                scales = f"{module}.scale"
            stored = _Stored(scheme, codes, scales, f"{module}.weight_zero_point" if scheme.zero_points else None)
        if scheme.kind == "nvfp4":
            stored = replace(stored, factor=f"{module}.weight_{'scale_2' if role == 'weight' else 'global_scale'}")
        order = next((f"{module}.{each}" for each in _ORDERS if f"{module}.{each}" in present), None)
        scale_type = self._files.type_of(stored.scales) if stored.scales in present else None
        self._matrices[f"{module}.weight"] = replace(stored, order=order, scale_type=scale_type)
        self.names -= {codes, stored.scales, stored.zeros, stored.factor, order}

    def _check_loosely(self, name: str, shape: tuple[int, ...], types: tuple[str, ...] = _FLOAT_TYPES) -> None:
        """Tools differ in the axes of size one that they give their scales."""
        stored = self._files.shape_of(name)
        same = [size for size in stored if size != 1] == [size for size in shape if size != 1]
        same = same and (shape[0] == 1 or stored[0] == shape[0])
        self._files.check(name, stored if same else shape, types)

    def _refuse_reordering(self, name: str, group: int) -> None:
        groups = self._files.read(name, (), torch.device("cpu"))
        if not torch.equal(groups.long(), torch.arange(len(groups), device=groups.device) // group):
            raise MonolaneError(f"activation reordering is not supported: tensor {name} reorders the columns")

    def _read(self, stored: _Stored, rows: slice, shape: tuple[int, ...], device: torch.device) -> Codes:
        columns, format = shape[1], stored.format(shape[1])
        codes = self._codes(stored, rows, device)[:, :columns]
        if format.block:
            return self._with_block_scales(stored, codes, rows)

        def by_group(values: Tensor) -> Tensor:
            groups = torch.arange(0, columns, format.group, device=device)
            return values[:, groups // (stored.scheme.block_columns or columns)]

        scales = by_group(self._scales(stored, rows, shape[0], device))
        if format.kind == "fp8":
            if ((codes & _FP8_NAN) == _FP8_NAN).any():
                raise MonolaneError(f"tensor {stored.codes} holds NaN")
            return Codes(format, columns, in_groups(codes, format.group), scales)
        if stored.zeros:
            zeros = by_group(self._packed_rows(stored, stored.zeros, rows, device))
        else:
            zeros = torch.full_like(scales, 1 << format.bits - 1, dtype=torch.uint8)
        codes = in_groups(codes.contiguous(), format.group)
        codes[:, -1, columns % format.group or format.group :] = zeros[:, -1:]
        return Codes(format, columns, codes, int_scales(scales, format.bits), zeros)

    def _codes(self, stored: _Stored, rows: slice, device: torch.device) -> Tensor:
        """uint8 [row, column], perhaps with padding."""
        if stored.scheme.packing == "awq":
            return self._packed_rows(stored, stored.codes, rows, device)
        if stored.transposed:
            return _unpacked(self._files.read(stored.codes, (slice(None), rows), device).T, stored.bits)
        codes = _unpacked(self._files.read(stored.codes, (rows,), device), stored.bits)
        return codes ^ 0x80 if stored.scheme.kind == "int8" and not stored.in_words else codes  # those are signed

    def _with_block_scales(self, stored: _Stored, codes: Tensor, rows: slice) -> Codes:
        scales = self._files.read(stored.scales, (rows,), codes.device)
        if stored.factor is None:
            scales = scales.view(torch.uint8)
            if (scales == MXFP4_NAN).any():
                raise MonolaneError(f"tensor {stored.scales} holds a scale that is NaN")
            return mxfp4_codes(codes, scales)
        if not (scales.half() >= 0).all():
            raise MonolaneError(f"tensor {stored.scales} holds a scale that is negative or NaN")
        divides = stored.scheme.packing == "weight_packed"  # compressed-tensors stores the reciprocal of ModelOpt's
        factor = self._files.read(stored.factor, (), codes.device).float().view(1)
        factor = factor * _E4M3_SHIFT if divides else factor / _E4M3_SHIFT
        if not (factor.reciprocal() if divides else factor).isfinite():
            raise MonolaneError(f"tensor {stored.factor} gives a scale that is not finite")
        return nvfp4_codes(codes, scales.half() * _E4M3_SHIFT, factor.expand(len(codes)), divides=divides)

    def _scales(self, stored: _Stored, rows: slice, height: int, device: torch.device) -> Tensor:
        """FP32 [row, block of columns], of a matrix with `height` rows."""
        block_rows = stored.scheme.block_rows or height
        blocks = slice(rows.start // block_rows, -(-rows.stop // block_rows))
        if stored.transposed:
            scales = self._files.read(stored.scales, (slice(None), blocks), device).T
        else:  # where one block covers all rows, its axis may be missing
            scales = self._files.read(stored.scales, (blocks,) if block_rows < height else (), device)
            scales = scales.reshape(blocks.stop - blocks.start, -1)
        if stored.scale_type == _E8M0_TYPE:  # whose NaN becomes infinite
            scales = e8m0_values(scales.view(torch.uint8))
        if not scales.isfinite().all():
            raise MonolaneError(f"tensor {stored.scales} holds a scale that is not finite")
        return scales.float()[torch.arange(rows.start, rows.stop, device=device) // block_rows - blocks.start]

    def _packed_rows(self, stored: _Stored, name: str, rows: slice, device: torch.device) -> Tensor:
        """uint8 [row, column], from a tensor whose words each hold four or eight rows of one column."""
        count = _WORD_BITS // stored.bits
        span = slice(rows.start // count, -(-rows.stop // count))
        if stored.transposed:
            words = self._files.read(name, (slice(None), span), device)
        else:
            words = self._files.read(name, (span,), device).T
        if stored.scheme.packing == "gptq":  # its writers take one off each zero point, with borrows across the word
            words = words + 0xFFFF_FFFF // ((1 << stored.bits) - 1)
        codes = _unpacked(words, stored.bits)
        if stored.scheme.packing == "awq":  # a word has its even rows first, and then its odd ones
            codes = codes.view(len(codes), -1, 2, 4).mT.flatten(1)
        return codes.T[rows.start % count :][: rows.stop - rows.start]


def blank_biases(files: TensorFiles) -> set[str]:
    """AutoGPTQ writes a bias of zeros where a model has none."""
    biases = (name.removesuffix("qweight") + "bias" for name in files.names if name.endswith(".qweight"))
    with files.kept_open():
        return {name for name in biases if name in files.names and not files.read(name, (), torch.device("cpu")).any()}


def _unpacked(packed: Tensor, bits: int) -> Tensor:
    """uint8 [row, code] from rows of any type, the lowest bits first."""
    return nibbles(packed) if bits == 4 else packed.flatten().contiguous().view(torch.uint8).view(len(packed), -1)
