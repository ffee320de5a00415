"""Where a model's large lookup table goes, what is said of that, and when it is refused."""

import json
from dataclasses import replace

import pytest
import torch

from monolane import backends
from monolane.backends import BackendOptions, capacity
from monolane.backends.protocol import BackendInfo
from monolane.bench.shapes import shape_folder
from monolane.checkpoint.folder import Checkpoint
from monolane.checkpoint.hub import Snapshot
from monolane.errors import MonolaneError
from monolane.estimate.forecast import forecast
from monolane.estimate.opening import open_workload
from monolane.kernel.cards import CARDS
from tests.support.shapes import model_of

GB = 10**9
SHAPE = "Qwen4-35B-A3B-FP8"  # 38.9 GB of weights, a table of 20.5, and 5.7 for a whole context


@pytest.fixture
def memory(monkeypatch):
    free = {"cpu": 100 * GB}
    monkeypatch.setattr(capacity, "free_bytes", lambda device: free[device.type])
    monkeypatch.setattr(capacity, "_shares_host_memory", lambda _: False)
    return free


def plan(**options):
    model = model_of(SHAPE)
    weight_bytes = model.weight_bytes(torch.bfloat16)
    return capacity.plan_capacity(model, torch.bfloat16, BackendOptions(**options), torch.device("cuda"), weight_bytes)


@pytest.mark.parametrize(
    ("gpu_gb", "options", "offloaded"),
    [
        (80, {}, False),
        (68, {}, True),  # the table would leave room for one context
        (68, {"max_model_len": 32768}, False),
        (68, {"table_memory": "gpu"}, False),
        (68, {"kv_cache_gb": 2}, False),
        (68, {"kv_cache_gb": 20}, True),
        (48, {}, True),
        (140, {"table_memory": "host"}, True),
    ],
)
def test_the_table_goes_on_the_gpu_if_it_leaves_a_useful_cache(memory, gpu_gb, options, offloaded):
    memory["cuda"] = gpu_gb * GB
    planned = plan(**options)
    info = BackendInfo(
        name="cuda",
        device_name="a card",
        bandwidth_bytes_per_s=None,
        vocab=1,
        capacity=planned,
        max_jobs=8,
        prefill_tokens=1,
    )
    assert str(info).endswith(f"with its lookup table of 20.5 GB {'in host memory' if offloaded else 'on the GPU'}")


@pytest.mark.parametrize("gpu_gb", [48, 70, 72, 74, 76, 140])
def test_the_estimate_names_the_place_that_the_engine_chooses(memory, gpu_gb):
    memory["cuda"] = gpu_gb * GB
    estimate = forecast(open_workload(SHAPE), replace(CARDS["h200"], free_bytes=gpu_gb * GB))
    assert estimate.fits and estimate.table_memory == ("host" if plan().offloaded else "gpu")
    assert ("stays in host memory" in estimate.notes[-1]) == plan().offloaded


def test_a_table_that_fits_nowhere_is_refused_before_the_download(memory, monkeypatch):
    monkeypatch.setattr(backends, "_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(Checkpoint, "needs_download", True)
    memory.update(cuda=48 * GB, cpu=16 * GB)
    with shape_folder(SHAPE, 0) as folder:
        checkpoint = Checkpoint.open(folder)
    with pytest.raises(MonolaneError, match=r"its lookup table needs 20\.98 GB there, and 16\.00 GB is free"):
        backends.refuse_before_download(checkpoint, BackendOptions(backend="torch"))
    with pytest.raises(MonolaneError, match="does not fit in GPU memory"):
        backends.refuse_before_download(checkpoint, BackendOptions(backend="torch", table_memory="gpu"))


@pytest.mark.parametrize(
    ("shape", "factors", "needed_gb"),
    [
        ("Qwen4-35B-A3B", ["weight_scale"], "20.98"),
        ("Qwen4-35B-A3B", ["weight_scale_2"], "13.30"),
        (SHAPE, [], "41.46"),
    ],
)
def test_before_the_download_the_index_tells_the_tables_type_whatever_the_config_says(
    memory, monkeypatch, shape, factors, needed_gb
):
    monkeypatch.setattr(backends, "_device", lambda _: torch.device("cuda"))
    memory.update(cuda=100 * GB, cpu=GB)
    names = [f"model.language_model.layers.1.ple.ple_embedding.ngram_embedding.{name}" for name in ["weight", *factors]]
    with shape_folder(shape, 0) as folder:
        index = {"weight_map": dict.fromkeys(names, "model-1.safetensors")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        checkpoint = replace(Checkpoint.open(folder), _snapshot=Snapshot("some/name", folder))
        with pytest.raises(MonolaneError, match=f"its lookup table needs {needed_gb} GB there"):
            backends.refuse_before_download(checkpoint, BackendOptions(backend="torch", table_memory="host"))


def test_an_unknown_place_is_refused():
    with pytest.raises(MonolaneError, match="table_memory must be one of auto, gpu, host, not 'disk'"):
        BackendOptions(table_memory="disk")
