"""A program may have set PyTorch's default type and device, and neither may reach what a backend allocates."""

from contextlib import contextmanager

import pytest
import torch

from monolane.backends import BackendOptions, open_backend
from monolane.backends.kernel import KernelBackend
from monolane.checkpoint.folder import Checkpoint
from monolane.kernel.sim import Simulator
from monolane.models import describe
from tests.backends.torch_rig import TOKENS, pages_of
from tests.support.checkpoints import write_checkpoint

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}


class Uncompiled(Simulator):
    def load(self, *what):
        return lambda arguments: lambda: True


@contextmanager
def other_defaults():
    """Nothing can be read from the meta device, so a tensor that is left there shows."""
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), "qwen2", rope_parameters=YARN)
    return Checkpoint.open(folder, random_weights=True)


def test_the_logits_are_the_same(checkpoint):
    model = describe(checkpoint)

    def logits():
        network = open_backend(checkpoint, model, BackendOptions(backend="torch", kv_cache_gb=1e-3)).network
        return network.logits(network.advance(TOKENS, 0, pages_of(network)))

    usual = logits()
    with other_defaults():
        assert torch.equal(logits(), usual)


def test_the_kernel_gets_the_same_memory(checkpoint):
    model = describe(checkpoint)

    def buffers():
        backend = KernelBackend(
            Uncompiled(), model, checkpoint.tensors, torch.bfloat16, BackendOptions(kv_cache_gb=1e-3)
        )
        held = vars(backend) | vars(backend.kernel)
        return {name: (each.device, each.nbytes) for name, each in held.items() if torch.is_tensor(each)}

    usual = buffers()
    with other_defaults():
        assert buffers() == usual != {}
