"""The Triton kernels against their PyTorch twins: on the GPU if there is one, or else in Triton's interpreter."""

import sys
import warnings
from itertools import pairwise

import pytest
import torch

from monolane import fused
from monolane.blocks import Attention, DeltaNet, Experts, mlp
from monolane.blocks.residual import Residual
from monolane.blocks.rope import Rope
from monolane.blocks.router import Router
from monolane.fused.products import Gate
from monolane.jobs import Chunk
from monolane.prefill.batches import BatchShape, batch_of
from monolane.weights import tiles
from monolane.weights.codes import mxfp4_codes
from monolane.weights.formats import MXFP4, SYMMETRIC_INT4, Format
from monolane.weights.matrix import PlainMatrix
from monolane.weights.parameters import Weights
from monolane.weights.quantize import quantize
from tests.backends.torch_rig import TOKENS, load
from tests.support.checkpoints import reference_logits, write_checkpoint
from tests.support.fused import DEVICE, DTYPE, ON_GPU, ULP, noise

pytestmark = [pytest.mark.gpu] if ON_GPU else []


@pytest.mark.parametrize("width", [576] if ON_GPU else [16, 576, 2048])
def test_the_norm_adds_each_update_once(both, width):
    def run():
        residual, gain = Residual(noise(5, width).float() * 1e-2), noise(width)
        first = residual.normalized(gain, 1e-4)
        residual.add(noise(5, width) * 300)  # whose squares overflow FP16
        return torch.stack((first, residual.normalized(gain, 1e-4), residual.normalized(gain, 0.5))), residual.total()

    (normed, total), (twin_normed, twin_total) = both(run)
    torch.testing.assert_close(normed, twin_normed, rtol=ULP, atol=1e-6)
    assert torch.equal(total, twin_total)


@pytest.mark.parametrize("width", [16, 2048, 2064])
def test_the_gate_pairs_each_gate_with_its_up(both, width):
    torch.testing.assert_close(*both(lambda: mlp._gate(noise(3, 2 * width) * 4)), rtol=2 * ULP, atol=1e-5)


HEAD_CASES = [(80, True), (64, False), (16, True), (48, False), (128, True), (240, False), (256, True)]


@pytest.mark.parametrize(("head_dim", "qk_norm"), HEAD_CASES[:1] if ON_GPU else HEAD_CASES)
def test_keys_and_values_reach_their_pages_and_nothing_else_and_come_back(both, head_dim, qk_norm):
    rope = Rope(tuple(0.9**i for i in range(head_dim // 2)))
    block = Attention(16, 3, 2, head_dim, 1e-2, rope, qk_norm=qk_norm)
    kind, tables = block.memory(), {rope: rope.table(100, DEVICE)}

    class Given:
        def __init__(self, values):
            self.multiply = self.normalized = lambda *_: values

    def run():
        pages = torch.randperm(9).tolist()
        layer = torch.full((9, *kind.shape), torch.nan, dtype=DTYPE, device=DEVICE)
        vectors = {"norm": None, "q_norm": noise(head_dim) / 4, "k_norm": noise(head_dim) / 4}
        results = []
        for start, end in pairwise([0, 1, 70, 100]):
            batch = batch_of([Chunk([0] * (end - start), start, [pages])], [kind], tables, layer.device)
            qkv, (span,) = Given(noise(end - start, 7 * head_dim) / 4), batch.spans[kind].each
            results += [
                block._project(Weights({"qkv": qkv}, vectors), qkv, batch, layer)[0],
                *span.load(layer, start // 2),
            ]
        return layer, results

    (layer, results), (twin_layer, twin_results) = both(run)
    torch.testing.assert_close(layer, twin_layer, rtol=2 * ULP, atol=2 * ULP, equal_nan=True)
    torch.testing.assert_close(results, twin_results, rtol=2 * ULP, atol=2 * ULP)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(("head_dim", "scaled"), [(48, True), (128, False)])
def test_an_fp8_cache_gets_pytorchs_own_codes_and_gives_them_back(both, head_dim, scaled):
    """The values are every kind of FP16 number, ties and NaNs too. RoPE's one position turns no key."""
    rope = Rope((1.0,) * (head_dim // 2))
    block = Attention(16, 2, 2, head_dim, 1e-2, rope).with_fp8_cache(scaled=scaled)
    kind, tables = block.memory(), {rope: rope.table(1, DEVICE).expand(100, -1, -1).contiguous()}
    vectors = {"k_scale": torch.tensor([0.25, 2.0]), "v_scale": torch.tensor([8.0, 0.5])}
    weights = Weights(vectors={role: each.to(DEVICE, DTYPE) for role, each in vectors.items()})

    def run():
        layer = torch.zeros((4, *kind.shape), dtype=kind.stored_as(DTYPE), device=DEVICE)
        batch = batch_of([Chunk([0] * 100, 0, [torch.randperm(4).tolist()])], [kind], tables, layer.device)
        values = (
            torch.randint(-(1 << 15), 1 << 15, (100, 2 * head_dim), dtype=torch.int16)
            .view(torch.float16)
            .to(DEVICE, DTYPE)
        )
        qkv = torch.cat((noise(100, 4 * head_dim), values), dim=1)
        queries = block._rotate_and_store(weights, qkv, batch, layer)
        return layer.float(), block._past(*batch.spans[kind].each, layer, block._scales(weights), queries)

    ours, twins = both(run)
    torch.testing.assert_close(ours, twins, rtol=0, atol=0, equal_nan=True)
    assert len(ours[0].nan_to_num().unique()) == 253  # all codes but minus zero and the two NaNs


FORMATS = [None, *(Format(kind, group) for group in (128, 64, 32) for kind in ("fp8", "int4"))]


@pytest.mark.parametrize("tile_rows", [8, 12, 16])
@pytest.mark.parametrize("format", FORMATS[:3] if ON_GPU else FORMATS, ids=str)
def test_unpacking_gives_exactly_the_weights_whole_or_in_pieces(both, format, tile_rows, monkeypatch):
    rows, columns = 27, 272  # neither whole tiles, nor whole groups, nor one program's worth
    values = noise(rows, columns) * torch.logspace(-5, 0, columns).to(DEVICE, DTYPE)[torch.randperm(columns)]
    slab = quantize(values.float(), format) if format else values
    memory = torch.zeros(40 * columns * 2, dtype=torch.uint8, device=DEVICE)
    matrix = tiles.tiled(memory, rows, columns, tile_rows, format, DTYPE)
    plain = PlainMatrix(torch.empty_like(values))
    for each in (matrix, plain):
        each.write(torch.arange(rows, device=DEVICE), slab)
    identity = torch.eye(columns, dtype=DTYPE, device=DEVICE)
    for scratch_bytes in (1 << 20, 1):
        monkeypatch.setattr(tiles, "_UNPACKED_BYTES", scratch_bytes)
        for product in both(lambda: matrix.multiply(identity)):
            assert torch.equal(product, plain.values.T)


@pytest.mark.parametrize(
    ("format", "tile_rows"), [(None, 16), (FORMATS[1], 8), (MXFP4, 16), (MXFP4, 12), (SYMMETRIC_INT4, 16)], ids=str
)
def test_each_run_gets_exactly_the_weights_of_its_expert(both, format, tile_rows, monkeypatch):
    monkeypatch.setattr(tiles, "_GROUPED_ROWS", 8)
    count, height, columns = 4, 48, 288
    rows, slab = count * height, noise(count * height, columns)
    if format == MXFP4:
        codes, scales = torch.randint(16, (rows, columns)), torch.randint(120, 134, (rows, columns // 32))
        slab = mxfp4_codes(codes.to(DEVICE, torch.uint8), scales.to(DEVICE, torch.uint8))
    elif format:
        slab = quantize(slab.float(), format)
    memory = torch.zeros(rows * columns * 2, dtype=torch.uint8, device=DEVICE)
    matrix, plain = tiles.tiled(memory, rows, columns, tile_rows, format, DTYPE), PlainMatrix(noise(rows, columns))
    for each in (matrix, plain):
        each.write(torch.arange(rows, device=DEVICE), slab)
    x = torch.eye(columns, dtype=DTYPE, device=DEVICE).repeat(2, 1)
    ends = torch.tensor([0, 1, 1, 2], dtype=torch.int32, device=DEVICE) * columns
    expected = plain.values.view(count, height, columns)[1::2].mT.flatten(0, 1)
    for scratch_bytes in (1 << 20, 1):
        monkeypatch.setattr(tiles, "_UNPACKED_BYTES", scratch_bytes)
        for product in both(lambda: matrix.multiply_grouped(x, ends)):
            assert torch.equal(product, expected)


@pytest.mark.parametrize("settings", [{}, {"bias": True, "gate": Gate(1.5, 1.702, 1.0)}, {"gate": Gate(1.5)}], ids=str)
def test_experts_gate_and_mix_their_rows_alike(both, settings):
    block = Experts(1040, 1040, Router(3, 2), 1e-6, **settings)
    owners = torch.tensor([0, 0, 2, 2], device=DEVICE)

    def run():
        biases = (noise(3 * 2080), noise(3 * 1040)) if block.bias else (None, None)
        places, shares = torch.tensor([[2, 0], [1, 3]], device=DEVICE), noise(2, 2).float()
        return block._gate(noise(4, 2080), biases[0], owners), block._combine(
            noise(4, 1040), biases[1], owners, places, shares
        )

    torch.testing.assert_close(*both(run), rtol=2 * ULP, atol=1e-5)


@pytest.mark.parametrize(
    "block",
    [DeltaNet(32, 16, 32, 128, 128, 4, 1e-6), DeltaNet(32, 2, 6, 48, 80, 3, 1e-6, sigmoid_gate=True)]
    if ON_GPU
    else [DeltaNet(32, 1, 1, 80, 16, 4, 1e-6), DeltaNet(32, 1, 2, 16, 48, 3, 1e-6, sigmoid_gate=True)],
)
def test_deltanet_gives_the_same_update_and_state(both, block):
    batches = [
        [Chunk([0] * 2, 0, [], (0, 1)), Chunk([0] * 150, 7, [], (2, 3), snapshot=80)],
        [Chunk([0], 2, [], (0, 1)), Chunk([0], 157, [], (2, 3)), Chunk([0], 0, [], (4, 4))],
        [Chunk([0] * 64, 3, [], (0, 1), snapshot=7), Chunk([0], 1, [], (4, 4))],
    ]

    def run():
        weights, updates = Weights(), []
        for role, parameter in block.parameters().items():
            if parameter.columns:
                weights.matrices[role] = PlainMatrix(noise(parameter.rows, parameter.columns) / parameter.columns**0.5)
            else:
                weights.vectors[role] = noise(parameter.rows) - (2 if role == "a_log" else 0)
        states = noise(5, block.memory().values).float()
        for chunks in batches:
            tokens = sum(len(chunk.tokens) for chunk in chunks)
            padding = 3 if fused.takes(states) else 0
            shape = BatchShape(tokens + padding, len(chunks) + padding, ())
            batch = shape.view(shape.pack(chunks).to(DEVICE), {}, chunks)
            residual = Residual(noise(tokens + 3, 32)[: shape.tokens].float())
            updates.append(block.forward(weights, residual, batch, states)[:tokens])
        history = states[:, -4 * block.channels :].view(5, -1, 4)[..., : block.taps - 1]
        return torch.cat(updates).float(), states[:, : -4 * block.channels], history

    for ours, twin in zip(*both(run), strict=True):
        assert (ours - twin).norm() < ULP * twin.norm()


def test_without_triton_there_is_one_warning_and_no_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "monolane.fused.pages", raising=False)
    fused._works.cache_clear()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        answers = [fused._works(torch.device(DEVICE), DTYPE) for _ in range(2)]
    fused._works.cache_clear()
    assert answers == [False, False]
    assert ["Triton" in str(each.message) for each in said] == [True]


@pytest.mark.skipif(ON_GPU, reason="on a GPU every test of a backend goes this way")
@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_a_whole_model_is_as_accurate_with_the_kernels_as_without(both, tmp_path, family):
    network = load(write_checkpoint(tmp_path, family, dtype=DTYPE), "auto").network
    (pool,) = network.pools.values()

    def run():
        pool.fill_(torch.nan)
        network.prefill(TOKENS[:20], 0, [[3, 1]])
        return network.logits(network.advance(TOKENS[20:30], 20, [[3, 1]]))

    exact = reference_logits(tmp_path, TOKENS[:30], torch.float32)[20:]
    error, twin_error = ((logits - exact).norm() for logits in both(run))
    assert error < 1.5 * twin_error < 0.02 * exact.norm()


def test_a_prefill_leaves_the_cache_that_a_whole_pass_leaves(tmp_path):
    network = load(write_checkpoint(tmp_path)).network
    (pool,) = network.pools.values()
    pool.zero_()
    network.warm()
    network.prefill(TOKENS[:20], 0, [[1]])
    network.advance(TOKENS[:20], 0, [[2]])
    assert pool[-1, 1].any()
    assert torch.equal(pool[:, 1], pool[:, 2])
