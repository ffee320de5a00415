"""MXFP4 in memory, and matrices that lie one below another."""

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from monolane.blocks.router import Router
from monolane.checkpoint.folder import Checkpoint
from monolane.checkpoint.random import RandomTensors
from monolane.weights import tiles
from monolane.weights.codes import joined, mxfp4_codes
from monolane.weights.formats import MXFP4, SYMMETRIC_INT4
from tests.support.quantized import write_quantized

CPU = torch.device("cpu")
DOWN = "model.layers.0.mlp.experts.*.down_proj.weight"


def test_mxfp4_means_what_it_means_to_transformers(tmp_path):
    source = Checkpoint.open(write_quantized(tmp_path, "mxfp4", "gpt_oss")).tensors
    stored = load_file(tmp_path / "model.safetensors")
    blocks, scales = (stored[f"model.layers.0.mlp.experts.down_proj_{part}"] for part in ("blocks", "scales"))
    theirs = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu()
    assert torch.equal(joined(list(source.slabs(DOWN, (8 * 64, 96), CPU))).weights(), theirs.mT.flatten(0, 1))


def test_mxfp4_lies_where_the_kernel_reads_it():
    codes, scales = torch.randint(16, (16, 160), dtype=torch.uint8), torch.randint(200, (16, 5), dtype=torch.uint8)
    scales[3, 0] = 0
    memory = torch.zeros(16 * MXFP4.row_bytes(160), dtype=torch.uint8)
    matrix = tiles.tiled(memory, 16, 160, 16, MXFP4, torch.float32)
    matrix.write(torch.arange(16), mxfp4_codes(codes, scales))
    records, read = memory.view(torch.int32).view(2, -1).tolist(), matrix.read(torch.arange(16))
    for row in (0, 3, 15):
        for column in range(256):
            record, run, j, t, h = (
                records[column // 128],
                column // 32 % 4,
                column // 8 % 4,
                column // 2 % 4,
                column % 2,
            )
            half, scale = record[(run * 16 + row) * 4 + t] >> 16 * h, record[256 + row] >> 8 * run & 255
            placed = half << 3 * j if j < 3 else (half >> 10 & 0x1B) * 0x4108  # as BF16's sign and bits 8 to 6
            code = placed >> 12 & 8 | placed >> 6 & 7
            if column >= 160:
                assert code == 0
                continue
            assert (code, scale) == (codes[row, column], scales[row, column // 32])
            size = (0, 0.5, 1, 1.5, 2, 3, 4, 6)[code % 8] * 2.0 ** (scale - 127)
            assert read[row, column] == (-size if code >= 8 else size)


@pytest.mark.parametrize("format", [MXFP4, SYMMETRIC_INT4], ids=str)
def test_random_codes_have_the_spread_of_random_weights(format):
    sources = (RandomTensors(torch.float32, format_of=rule) for rule in (None, lambda *_: format))
    plain, drawn = (next(source.slabs(DOWN, (64, 2880), CPU)) for source in sources)
    assert drawn.format == format
    assert 0.7 < drawn.weights().std() / plain.std() < 1.42


@pytest.mark.parametrize("tile_rows", [12, 16])
def test_a_cpu_unpacks_only_the_experts_that_were_chosen(monkeypatch, tile_rows):
    values, x = torch.randn(5, 48, 32).half(), torch.randn(3, 32).half()
    matrix = tiles.tiled(torch.zeros(values.nbytes, dtype=torch.uint8), 240, 32, tile_rows, None, torch.float16)
    matrix.write(torch.arange(240), values.flatten(0, 1))
    unpacked, product = [], tiles.grouped_product
    monkeypatch.setattr(tiles, "grouped_product", lambda x, w, ends: unpacked.append(len(w)) or product(x, w, ends))
    products = matrix.multiply_grouped(x, torch.tensor([0, 2, 2, 3, 3], dtype=torch.int32))
    torch.testing.assert_close(products, torch.cat((x[:2] @ values[1].T, x[2:] @ values[3].T)))
    assert unpacked == [2 * 48]


def test_a_tie_goes_to_the_lower_expert():
    logits = torch.zeros(1, 40)
    logits[0, 30] = 1
    experts, shares = Router(40, 3).route(logits, {}, None)
    assert experts.tolist() == [[30, 0, 1]]
    torch.testing.assert_close(shares, torch.tensor([[1.0, 0, 0]]).softmax(dim=1))
