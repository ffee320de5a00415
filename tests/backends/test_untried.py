"""The kernel on a card that it has never run on: the simulator, when it says that it is one."""

import ctypes
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch

from monolane.backends import BackendOptions
from monolane.backends.kernel import KernelBackend
from monolane.checkpoint.folder import Checkpoint
from monolane.errors import MonolaneError
from monolane.kernel import HEADERS
from monolane.models import describe
from monolane.peers import ALONE, Alone
from monolane.ranks.group import Group, Rendezvous
from tests.support.checkpoints import write_checkpoint
from tests.support.kernel import decode, new_job, open_machine, prefilled, random_tokens

COMPILING = threading.Lock()  # so that a second rank finds the first one's kernel


class Untried:
    """`tamper` may change each launch's arguments."""

    def __init__(self, machine, tamper=lambda arguments: None, untried=True, **info):
        self.info = replace(machine.info, untried=untried, **info)
        self._machine, self._tamper = machine, tamper

    def load(self, *what):
        with COMPILING:
            launch = self._machine.load(*what)
        return lambda arguments: (arguments.job_count and self._tamper(arguments)) or launch(arguments)


def load(folder, machine, peers=ALONE):
    """With the least pool that there is."""
    checkpoint, options = Checkpoint.open(folder), BackendOptions(kv_cache_gb=1e-4, tensor_parallel_size=peers.count)
    return KernelBackend(machine, describe(checkpoint), checkpoint.tensors, torch.bfloat16, options, peers=peers)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"), num_attention_heads=2, num_key_value_heads=1)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("hybrid"), "qwen3_next", num_hidden_layers=2)


@pytest.fixture(scope="module")
def mi300x(tmp_path_factory):
    """Its kernel has GELU for SiLU if given a pace, which plain loads do not use. So one build is sound or faulty."""
    headers = shutil.copytree(HEADERS, tmp_path_factory.mktemp("planted") / "device")
    text = (headers / "blocks/mlp.cuh").read_text()
    right = "[](float gate, float up) { return activate<GateSpec{}>(gate, up); }"
    wrong = "[&](float gate, float up) { return swish(gate, self.launch.pace.ns_per_mb ? 1.702f : 1.0f) * up; }"
    assert text.count(right) == 1
    (headers / "blocks/mlp.cuh").write_text(text.replace(right, wrong))
    return partial(Untried, open_machine("sim_as_mi300x", sms=2, headers=headers))


def test_a_sound_kernel_is_labelled_and_the_check_leaves_no_trace(llama, mi300x):
    caches, generator = [], torch.get_rng_state()
    checked, unchecked = (
        load(llama, mi300x(lambda launch: caches.append(launch.pools[0].start))),
        load(llama, mi300x(untried=False)),
    )
    assert str(checked.info).endswith("(compiled and simulated, not yet run on hardware)")
    assert (unchecked.info.note, unchecked.kernel.launches) == (None, 0)
    assert len(caches) == 3
    assert next(iter(checked.network.pools.values())).data_ptr() not in caches
    assert torch.equal(torch.get_rng_state(), generator)
    prompt = random_tokens(checked, 9)
    assert torch.equal(*(decode(each, prompt, prefilled(each, prompt, 2), 2)[1] for each in (checked, unchecked)))


def use_gelu(launch):
    launch.pace.ns_per_mb = 1


def test_a_kernel_with_a_slightly_wrong_gate_is_refused(llama, mi300x):
    with pytest.raises(MonolaneError, match=r'check on the simulator .* in attention layer 1 are .* backend="torch"'):
        load(llama, mi300x(use_gelu))


def turn_too_little(launch):
    launch.ropes[0] -= 32 * 4  # one position of heads of 32


def lose_the_split(launch):
    pages = (ctypes.c_int * 9).from_address(launch.jobs[0].pages)
    pages[8] = pages[0]


def mix_up_one_column(launch):
    launch.jobs[5].token += 1


def turn_drafts_too_little(launch):
    if launch.jobs[0].history:
        turn_too_little(launch)


def sample_hot(launch):
    launch.jobs[3].sampling.temperature = 100


@pytest.mark.parametrize(
    ("tamper", "verdict"),
    [
        (turn_too_little, "keys in attention layer 0 are .* times as far"),
        (lose_the_split, "are NaN"),
        (mix_up_one_column, "wide passes differ"),
        (turn_drafts_too_little, "with drafts differ"),
        (sample_hot, "sampler"),
    ],
)
def test_a_fault_in_any_kind_of_pass_is_refused_by_name(llama, mi300x, tamper, verdict):
    with pytest.raises(MonolaneError, match=verdict):
        load(llama, mi300x(tamper))


def test_a_mismatch_on_one_text_alone_is_taken_for_a_near_tie(llama, mi300x):
    backend = load(llama, mi300x(lambda launch: turn_too_little(launch) if launch.record_tag <= 3 else None))
    assert backend.kernel.launches == 6


def on_two_ranks(folder, tampers):
    rendezvous = Rendezvous.hosted([torch.device("cpu")] * 2)

    def rank(index):
        try:
            return load(
                folder, Untried(open_machine("sim", sms=2), *tampers[index]), Group(rendezvous, index)
            ).info.note
        except MonolaneError as error:
            return str(error)

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(rank, range(2)))


@pytest.mark.slow
def test_ranks_with_experts_and_state_pass_or_refuse_together(hybrid):
    assert on_two_ranks(hybrid, [(), ()]) == ["compiled and simulated, not yet run on hardware"] * 2

    def share_a_state(launch):
        launch.jobs[1].slots[1] = launch.jobs[0].slots[0]

    assert all("wide passes differ" in verdict for verdict in on_two_ranks(hybrid, [(), (share_a_state,)]))


def test_on_a_display_a_launch_ends_by_itself(llama, mi300x):
    backend = load(llama, mi300x(untried=False, longest_run_s=0))
    prompt = random_tokens(backend, 4)
    made, _ = decode(backend, prompt, prefilled(backend, prompt, 200), 200)
    assert 0 < len(made) < 200


def test_the_kernel_gets_masks_at_the_devices_address_for_them(llama, mi300x):
    class Elsewhere(Alone):
        def share_host(self, size_bytes, device):
            self.size_bytes = size_bytes
            return super().share_host(size_bytes, device)[0], 2**40

    peers, launches = Elsewhere(), []
    backend = load(llama, mi300x(lambda launch: launches.append(launch) or "not launched", untried=False), peers)
    backend.decode([new_job(backend, [1], [[0]], 1, masked=masked) for masked in (False, True)])
    assert [job.mask for job in launches[0].jobs[:2]] == [None, 2**40 + peers.size_bytes // 8]


@pytest.mark.gpu
@pytest.mark.parametrize("machine", ["cuda", "cuda_as_rtx4090"])
@pytest.mark.parametrize("model", ["llama", "hybrid"])
def test_the_check_passes_on_this_gpu(request, model, machine):
    assert load(request.getfixturevalue(model), Untried(open_machine(machine))).kernel.launches >= 2
