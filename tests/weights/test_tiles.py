"""The packed matrix, against its layout read one weight at a time."""

import struct

import pytest
import torch

from monolane.weights import tiles
from monolane.weights.formats import GROUPS, NVFP4, SYMMETRIC_INT4, Format
from monolane.weights.quantize import quantize

FORMATS = [Format(kind, group) for kind in ("fp8", "int8", "int4") for group in GROUPS]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ROWS, COLUMNS, SPARE_BYTES = 27, 144, 64  # neither whole tiles nor whole groups


def e4m3(byte):
    exponent, mantissa = byte >> 3 & 15, byte & 7
    return (-1) ** (byte >> 7) * (mantissa + 8 * bool(exponent)) * 2.0 ** (max(exponent, 1) - 10)


def weight_at(data, format, tile_rows, row, column):
    code_bytes = tile_rows * format.group * format.bits // 8
    record = (row // tile_rows * -(-COLUMNS // format.group) + column // format.group) * (code_bytes + 4 * tile_rows)
    run, in_run = divmod(column % format.group, 128 // format.bits)
    j, t, h = in_run // 8, in_run % 8 // 2, in_run % 2
    (word,) = struct.unpack_from("<I", data, record + (run * tile_rows + row % tile_rows) * 16 + 4 * t)
    code = word >> (16 * h + format.bits * j) & (1 << format.bits) - 1
    (bits,) = struct.unpack_from("<I", data, record + code_bytes + 4 * (row % tile_rows))
    zero = bits % 2**format.bits
    step, bits = (e4m3(code), bits) if format.kind == "fp8" else (code - zero, bits - zero)
    return step * struct.unpack("<f", struct.pack("<I", bits))[0]


def packed(format, tile_rows, dtype=torch.bfloat16, device="cpu"):
    """A matrix written in two shuffled halves, its memory, and its FP32 weights."""
    generator = torch.Generator().manual_seed(0)
    values = (torch.randn(ROWS, COLUMNS, generator=generator) + torch.randn(ROWS, 1, generator=generator)).to(device)
    size_bytes = -(-ROWS // tile_rows) * tile_rows * format.row_bytes(COLUMNS)
    memory = torch.zeros(size_bytes + SPARE_BYTES, dtype=torch.uint8, device=device)
    matrix = tiles.tiled(memory, ROWS, COLUMNS, tile_rows, format, dtype)
    for rows in torch.randperm(ROWS, generator=generator).to(device).chunk(2):
        matrix.write(rows, quantize(values[rows], format))
    return matrix, memory, quantize(values, format).weights()


@pytest.mark.parametrize("tile_rows", [8, 12, 16])
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_every_weight_lies_where_the_kernel_looks_and_padding_means_zero(format, tile_rows):
    _, memory, weights = packed(format, tile_rows)
    data = memory.numpy().tobytes()
    expected = torch.nn.functional.pad(weights, (0, -COLUMNS % format.group, 0, -ROWS % tile_rows))
    rows, columns = map(range, expected.shape)
    found = [[weight_at(data, format, tile_rows, row, column) for column in columns] for row in rows]
    assert torch.equal(torch.tensor(found), expected)
    assert not any(data[-SPARE_BYTES:])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("format", [*FORMATS, NVFP4, SYMMETRIC_INT4], ids=str)
def test_reading_and_multiplying_in_pieces_round_each_weight_once(format, dtype, device, monkeypatch):
    matrix, _, weights = packed(format, 16 if format.needs_full_tiles else 12, dtype, device)
    weights, identity = weights.to(dtype), torch.eye(COLUMNS, dtype=dtype, device=device)
    rows = torch.tensor([26, 0, 13], device=device)
    assert torch.equal(matrix.read(rows), weights[rows])
    assert torch.equal(matrix.multiply(identity), weights.T)
    monkeypatch.setattr(tiles, "_UNPACKED_BYTES", 1)
    assert torch.equal(matrix.multiply(identity), weights.T)
    bias = torch.arange(ROWS, dtype=dtype, device=device)
    assert torch.equal(matrix.multiply(identity[:1] * 0, bias)[0], bias)


def test_without_a_format_the_same_bytes_hold_plain_weights():
    values, memory = torch.randn(ROWS, COLUMNS).half(), torch.zeros(32 * COLUMNS * 2 + 1, dtype=torch.uint8)
    matrix = tiles.tiled(memory, ROWS, COLUMNS, 16, None, torch.float16)
    matrix.write(torch.arange(ROWS), values)
    assert torch.equal(memory[16:32].view(torch.float16), values[1, :8])
    assert torch.equal(matrix.multiply(torch.eye(COLUMNS).half()), values.T)
