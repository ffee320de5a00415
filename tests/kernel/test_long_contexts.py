"""One pass at 128K with real widths, against prefill. The past is noise, so that nothing has to compute it.

The simulator has an H100's 132 SMs here, and so as many splits, levels of selection and idle SMs as that card.
"""

import pytest
import torch

from monolane.backends import BackendOptions
from monolane.backends.kernel import KernelBackend
from monolane.bench.shapes import shape_folder
from monolane.checkpoint.folder import Checkpoint
from monolane.checkpoint.options import CheckpointOptions
from monolane.jobs import Chunk
from monolane.memory.kinds import first_visible
from monolane.models import describe
from tests.support.kernel import BACKENDS, decode, free_pages, open_machine, random_tokens

pytestmark = pytest.mark.slow
POSITION = (1 << 17) - 1  # which completes an entry of every compressor
SMALL_VOCAB = {"vocab_size": 2304, "bos_token_id": None, "eos_token_id": 7}
# The layers, and the config's changes. Every expert is chosen, so that no near-tie of a router counts.
CASES = {
    "GLM-4.7-Flash": (1, {"intermediate_size": 256}),
    "Qwen4-35B-A3B": (2, {"num_experts": 8, "ple_layer_ids": []}),
    "DeepSeek-V4-Flash": (
        2,
        {"layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"], "mlp_layer_types": ["moe"] * 2}
        | {"n_routed_experts": 6, "moe_intermediate_size": 256, "num_attention_heads": 8, "o_groups": 1},
    ),
}


def open_shape(shape, machine):
    layers, changes = CASES[shape]
    with shape_folder(shape, 2 * POSITION, layers) as folder:
        checkpoint = Checkpoint.open(folder, CheckpointOptions(hf_overrides=SMALL_VOCAB | changes), random_weights=True)
    options = BackendOptions(max_model_len=POSITION + 2, kv_cache_gb=0.4, speculate="off")
    runner = open_machine(machine, sms=132, timeout_ns=10**13)
    return KernelBackend(runner, describe(checkpoint), checkpoint.tensors, checkpoint.stored_dtype, options)


def visible_pages(backend):
    """Page tables in which the pages before a window repeat its first."""
    free, tables = free_pages(backend), []
    for table, kind in zip(backend.info.capacity.tables, backend.network.paged, strict=True):
        first = first_visible(POSITION, kind.window) // table.page_tokens
        own = [free[table.pool].pop() for _ in range(first, (POSITION + 1) // table.page_tokens + 1)]
        tables.append(own[:1] * first + own)
    return tables


def make_past(network, seed):
    """The noise is large, so that attention has peaks and does not average it away. Recurrent state is zeros."""
    noise = 3 * torch.randn(1_000_003, generator=torch.Generator().manual_seed(seed)).to(network.device)
    for kind in network.paged:
        for piece in network.pools[kind].view(-1).split(len(noise)):
            piece.copy_(noise[: len(piece)])
    for pool in network.states:
        pool.zero_()


@pytest.mark.parametrize("machine", BACKENDS)
@pytest.mark.parametrize("shape", CASES)
def test_the_kernel_and_prefill_read_the_same_long_past(shape, machine):
    """Another past shows how much attention counts. Rounding decides a few of an indexer's last choices."""
    backend = open_shape(shape, machine)
    network, tokens, pages = backend.network, random_tokens(backend, POSITION + 1), visible_pages(backend)
    slots = (0, 1) if network.states else None

    def after_past(seed, run):
        make_past(network, seed)
        with network.recording_routes() as routes:
            logits = run()[0].clone()
        return logits, [set(choices[POSITION].tolist()) for choices in routes.of_choosers()]

    def prefill():
        return network.last_logits([Chunk(tokens[-1:], POSITION, pages, slots)])

    (expected, wanted), (other, _) = after_past(0, prefill), after_past(1, prefill)
    logits, chosen = after_past(0, lambda: decode(backend, tokens, pages, 1, slots=slots)[1])
    assert (logits - expected).norm() < 0.1 * (other - expected).norm()
    assert all(len(own & theirs) >= 0.95 * len(theirs) for own, theirs in zip(chosen, wanted, strict=True))
