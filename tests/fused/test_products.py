"""The products on tiles in place, against the same weights in plain rows."""

from dataclasses import replace

import pytest
import torch

from monolane import fused
from monolane.blocks import Experts
from monolane.blocks.experts import SharedExpert
from monolane.blocks.residual import Residual
from monolane.blocks.router import Router
from monolane.fused import products
from monolane.fused.blocking import Cut, blockings
from monolane.fused.products import Gate
from monolane.jobs import Chunk
from monolane.prefill.batches import BatchShape
from monolane.weights.codes import mxfp4_codes, weights_of
from monolane.weights.formats import MXFP4, NVFP4, SYMMETRIC_INT4, Format
from monolane.weights.matrix import PlainMatrix
from monolane.weights.parameters import Weights
from monolane.weights.quantize import quantize
from monolane.weights.tiles import LONG_TOKENS, tiled
from tests.support.fused import DEVICE, DTYPE, ON_GPU, ULP, noise

pytestmark = [pytest.mark.usefixtures("in_place"), *([pytest.mark.gpu] if ON_GPU else [])]
BF16, FP16 = torch.bfloat16, torch.float16
FP8 = Format("fp8", 128)


def matrix_of(rows, columns, tile_rows=16, format=None, dtype=DTYPE):
    """A matrix in tiles, and what its weights mean."""
    slab = (noise(rows, columns) * (noise(rows, 1).abs() + 0.5) * columns**-0.5).to(dtype)
    if format == MXFP4:
        codes, scales = torch.randint(16, (rows, columns)), torch.randint(118, 124, (rows, columns // 32))
        slab = mxfp4_codes(codes.to(DEVICE, torch.uint8), scales.to(DEVICE, torch.uint8))
    elif format:
        slab = quantize(slab.float(), format)
    memory = torch.zeros((rows + 16) * columns * 2, dtype=torch.uint8, device=DEVICE)
    matrix = tiled(memory, rows, columns, tile_rows, format, dtype)
    matrix.write(torch.arange(rows, device=DEVICE), slab)
    assert matrix.in_place
    return matrix, weights_of(slab).float()


def slow(*case):
    return pytest.param(*case, marks=[] if ON_GPU else pytest.mark.slow)


@pytest.mark.parametrize(
    ("format", "tile_rows", "columns", "dtype"),
    [
        (FP8, 12, 256, BF16),
        (MXFP4, 16, 160, BF16),
        slow(None, 8, 192, BF16),
        slow(Format("fp8", 32), 16, 192, FP16),
        slow(Format("int4", 64), 8, 256, BF16),
        slow(Format("int4", 128), 16, 128, FP16),
        slow(SYMMETRIC_INT4, 16, 256, BF16),
        slow(SYMMETRIC_INT4, 16, 192, FP16),
        slow(MXFP4, 12, 288, FP16),
        slow(Format("int8", 64), 12, 192, BF16),
        slow(NVFP4, 16, 256, BF16),
        slow(NVFP4, 16, 160, FP16),
    ],
    ids=str,
)
def test_each_weight_is_rounded_once(format, tile_rows, columns, dtype):
    matrix, weights = matrix_of(152, columns, tile_rows, format, dtype)
    product = matrix.multiply(torch.eye(columns, dtype=dtype, device=DEVICE))
    torch.testing.assert_close(product.float(), weights.T, rtol=0.51 * torch.finfo(dtype).eps, atol=1e-5)


@pytest.mark.parametrize(("rows", "fp32"), [slow(328, False), slow(67, False), slow(67, True)])
def test_any_cut_gives_the_product_with_its_bias(rows, fp32):
    matrix, weights = matrix_of(rows, 320)
    x, bias = noise(150, 320), noise(rows)
    expected = x.float() @ weights.T + bias.float()
    tall, middle, short = blockings(matrix.in_place.layout)
    for cut in (Cut(tall, 128), Cut(middle, 48, splits=2), Cut(short, 80, splits=5)):
        product = products.multiply(x, matrix.in_place, bias, fp32=fp32, cut=cut)
        torch.testing.assert_close(product.float(), expected, rtol=1e-5 if fp32 else ULP, atol=1e-4)


@pytest.mark.parametrize(
    ("router", "settings", "format", "tokens"),
    [
        (Router(5, 3), {"bias": True, "gate": Gate(1.5, 1.702, 1.0)}, MXFP4, 30),
        slow(Router(5, 3, normalised=False), {"shared": SharedExpert(gated=True)}, FP8, 290),
        slow(Router(5, 3, "sigmoid"), {"gate": Gate(1.5), "shared": SharedExpert()}, MXFP4, 30),
        slow(Router(5, 3, "sqrt_softplus"), {"gate": Gate(1.5), "shared": SharedExpert(apart_width=128)}, MXFP4, 30),
    ],
    ids=["biases", "gated shared", "shared", "shared apart"],
)
def test_experts_compute_as_in_pytorch_and_padding_chooses_none(router, settings, format, tokens, monkeypatch):
    block, padded = Experts(128, 128, router, 1e-6, **settings), tokens + 10
    weights, plain = Weights(), Weights()
    for role, parameter in block.parameters().items():
        if parameter.columns:
            own = None if role == "router" else format
            weights.matrices[role], values = matrix_of(parameter.rows, parameter.columns, format=own)
            plain.matrices[role] = PlainMatrix(values.to(DTYPE).float().cpu())
        else:
            weights.vectors[role] = noise(parameter.rows)
            plain.vectors[role] = weights.vectors[role].float().cpu()
    shape, x = BatchShape(padded, 1, ()), noise(padded, 128)
    x[tokens:] = torch.nan
    batch = shape.view(shape.pack([Chunk([0] * tokens, 0, [])]).to(DEVICE), {})
    monkeypatch.setattr(Residual, "normalized", lambda self, *_: self.total())
    update = block.forward(weights, Residual(x), batch, None)[:tokens].float().cpu()
    routes = fused.routing.route(noise(padded, 5).float(), batch.tokens, batch.positions, router, None, None, False)
    assert routes.pieces.table[:, 2].sum() == 3 * tokens

    monkeypatch.setattr(fused, "takes", lambda _: False)
    expected = block.forward(plain, Residual(x[:tokens].float().cpu()), batch, None)
    assert ((update - expected).norm(dim=1) < 2 * ULP * expected.norm(dim=1)).all()


@pytest.mark.parametrize(
    "router",
    [
        Router(15, 4, "sigmoid", scale=2.5, selection_bias=True, groups=5, chosen_groups=2),
        Router(9, 3, "sqrt_softplus", normalised=False, scale=1.5, selection_bias=True),
        Router(9, 3, "sqrt_softplus", scale=1.5, table_tokens=20),
        Router(20, 3, folded_onto=7),
    ],
    ids=["groups", "not normalised", "table", "folded"],
)
def test_every_rule_routes_as_in_pytorch(router):
    logits, ids = 4 * noise(12, router.count, dtype=torch.float32), torch.arange(19, 7, -1, device=DEVICE).int()
    logits[0] -= 30  # scores that all but vanish
    bias = 8 + 0.1 * noise(router.count, dtype=torch.float32) if router.selection_bias else None
    table = noise(20, router.count).topk(router.chosen).indices.int().flatten() if router.table_tokens else None
    routes = fused.routing.route(logits, ids, ids, router, bias, table, True)
    experts, shares = router.route(logits, {"selection_bias": bias, "expert_table": table}, ids)
    assert routes.experts.tolist() == [[*row, router.stored] for row in experts.tolist()]
    torch.testing.assert_close(routes.shares, torch.nn.functional.pad(shares, (0, 1), value=1), rtol=1e-4, atol=0)


@pytest.mark.slow
def test_fp8_inputs_are_rounded_once_by_token_and_only_in_long_products():
    matrix, weights = matrix_of(264, 384, 12, FP8)
    matrix = replace(matrix, fp8_inputs=True)
    x = noise(150, 384) * torch.logspace(-3, 2, 150)[:, None].to(DEVICE, DTYPE)
    codes, scales = fused.rows.to_fp8(x)
    rounded = codes.float().unflatten(1, (-1, 8, 2)).transpose(2, 3).flatten(1) * scales[:, None]
    bound = 2**-4 if ON_GPU else 2**-2  # the interpreter drops a rounding's carry into the exponent
    assert ((rounded - x).norm(dim=1) < bound * x.float().norm(dim=1)).all()
    for tokens, inputs in ((150, rounded), (100, x.float())):
        expected = inputs[:tokens] @ weights.T
        assert ((matrix.multiply(x[:tokens]) - expected).norm(dim=1) < ULP * expected.norm(dim=1)).all()


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "tile_rows"), [(None, 16), (None, 8), (None, 12), (FP8, 16)], ids=str)
def test_a_long_product_and_its_gate(format, tile_rows):
    matrix, weights = matrix_of(2064, 320, tile_rows, format)
    x, bias = noise(LONG_TOKENS + 70, 320), noise(2064)
    expected = x.float() @ weights.to(DTYPE).float().T + bias.float()
    torch.testing.assert_close(matrix.multiply(x, bias).float(), expected, rtol=ULP, atol=1e-4)
    gates, ups = expected.unflatten(1, (-1, 2, 8)).unbind(2)
    gated = (torch.nn.functional.silu(gates) * ups).flatten(1)
    torch.testing.assert_close(matrix.multiply_gated(x, bias).float(), gated, rtol=ULP, atol=1e-4)
