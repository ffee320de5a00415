"""How many GPUs the replicas ask Ray for."""

import sys
from types import SimpleNamespace

import pytest

from monolane import MonolaneError
from monolane.replicas import ReplicaOptions
from monolane.replicas.run import fit_to_cluster


def fitted(monkeypatch, found, address):
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(cluster_resources=lambda: {"GPU": found} if found else {}))
    return fit_to_cluster(ReplicaOptions(count=2, gpus=2, ray_address=address))


@pytest.mark.parametrize(("found", "address", "gpus"), [(4, None, 2), (0, None, 0), (0, "auto", 0), (3, "auto", 2)])
def test_replicas_take_their_gpus_unless_there_are_none_at_all(monkeypatch, found, address, gpus):
    assert fitted(monkeypatch, found, address).gpus == gpus


def test_a_machine_with_too_few_gpus_is_refused(monkeypatch):
    with pytest.raises(MonolaneError, match="2 replicas need 4 GPUs, but Ray has 3"):
        fitted(monkeypatch, 3, None)
