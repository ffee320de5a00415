"""Prefill's CUDA kernels, as NVRTC compiles them for Hopper."""

import pytest
import torch

from monolane.fused import blocking, gemm, hopper, latent_attention, paged_attention, products

pytest.importorskip("cuda.bindings.nvrtc")
BF16 = torch.bfloat16


def products_of(coding, routed=False, fp8_inputs=False, group=128):
    layout = blocking.Layout(4096, 4096, 16, coding, 64 if coding == "plain" else group, fp8_inputs)
    blockings = [blocking.routed_blocking(layout)] if routed else blocking.blockings(layout)
    return [products.kernel(layout, BF16, products.Gate(), False, routed, each) for each in blockings]


KERNELS = {
    "plain": products_of("plain"),
    "fp8 inputs": products_of("fp8", fp8_inputs=True)[-1:],
    **{f"{coding} experts": products_of(coding, routed=True) for coding in ("fp8", "int8", "int4", "mxfp4", "nvfp4")},
    "symmetric int4 experts": products_of("symmetric_int4", routed=True, group=32),
    "long products": [gemm.kernel(16, True, BF16), gemm.kernel(0, False, BF16)],
    "attention": [paged_attention.kernel(4, 8, size, 16, BF16) for size in paged_attention.BLOCKINGS],
    "attention in fp8": [paged_attention.kernel(4, 8, size, 32, BF16, fp8=True) for size in paged_attention.BLOCKINGS],
    "masked attention": [paged_attention.kernel(2, 8, 256, 16, BF16, masked=True)],
    "latent attention": [latent_attention.kernel(20, 512, 64, 16, BF16)],
}


@pytest.mark.more_builds
@pytest.mark.parametrize("name", KERNELS)
def test_the_tensor_cores_work_in_the_background(name):
    """Short of registers, the assembler waits for each product, and says so only in its log."""
    for kernel in KERNELS[name]:
        assert "serialized" not in hopper.COMPILER.build(kernel.source(), hopper.ARCHITECTURE).log
