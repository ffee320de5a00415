"""How large the pools of KV and of recurrent state, and the context, can be, worked out before anything is loaded."""

import os
import re
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from monolane.backends.options import BackendOptions
from monolane.errors import MonolaneError
from monolane.memory.sizes import LEAST_SLOTS, CacheSizes, Capacity
from monolane.models.model import Model
from monolane.peers import ALONE, Peers

_GB = 10**9
GPU_WORKING_BYTES = 2 * _GB  # a prefill's activations and graphs, a load's slab, the libraries' workspaces
_CPU_WORKING_BYTES = _GB // 2  # chunks are shorter there
_USUAL_ROPE_BYTES = 400 * 10**6  # the working memory has room for RoPE tables of 256K positions in any family
_GPU_MIN_POOL_BYTES = _GB  # short contexts still get a useful prefix cache
_CPU_MAX_POOL_BYTES = 2 * _GB  # the host's memory has other users
_USEFUL_CONTEXTS = 2


def plan_capacity(
    model: Model,
    dtype: torch.dtype,
    options: BackendOptions,
    device: torch.device,
    weight_bytes: int,
    peers: Peers = ALONE,
) -> Capacity:
    """Raises a `MonolaneError` if the model, or the context or pool that was asked for, does not fit.

    `model` is split, and `weight_bytes` is that of all local shards. Every process plans for the one with least room.
    Offloadable parameters go on the GPU if they leave it a useful cache, and otherwise stay in host memory.
    """
    table_bytes = model.local_offloadable_bytes(dtype, peers.count)
    plan = partial(_plan_beside, model, dtype, options, device, peers)
    if not table_bytes:
        return plan(weight_bytes)
    if _shares_host_memory(device) or options.table_memory == "gpu":
        capacity = plan(weight_bytes + table_bytes)
        return replace(capacity, offloadable_bytes=table_bytes, offloaded=device.type != "cuda")
    without = plan(weight_bytes)
    if options.table_memory == "auto":
        cache = model.cache_sizes(dtype, options.max_model_len, peers.count)
        with suppress(MonolaneError):
            plan(weight_bytes + table_bytes + (0 if options.kv_cache_gb else useful_cache_bytes(cache)))
            return replace(plan(weight_bytes + table_bytes), offloadable_bytes=table_bytes)
    needed, free = peers.count * (table_bytes + _CPU_WORKING_BYTES), peers.least(free_bytes(torch.device("cpu")))
    if needed > free:
        raise MonolaneError(
            f"the model does not fit in host memory: its lookup table needs {_gb(needed)} there, and {_gb(free)} is "
            "free; if the GPU has room for it, set table_memory=gpu"
        )
    return replace(without, offloadable_bytes=table_bytes, offloaded=True)


def useful_cache_bytes(cache: CacheSizes) -> int:
    """Room for a second conversation or for side requests, which is worth more than a lookup table on the GPU."""
    return cache.size_bytes(_USEFUL_CONTEXTS * cache.context_pages, LEAST_SLOTS)


def extra_rope_bytes(model: Model, positions: int) -> int:
    """What the RoPE tables of a very long context add to the working memory."""
    return max(0, sum(rope.table_bytes(positions) for rope in model.ropes) - _USUAL_ROPE_BYTES)


def _plan_beside(
    model: Model,
    dtype: torch.dtype,
    options: BackendOptions,
    device: torch.device,
    peers: Peers,
    weight_bytes: int,
    rope_bytes: int = 0,
) -> Capacity:
    asked = options.max_model_len
    if asked is not None and asked > model.max_positions:
        raise MonolaneError(f"max_model_len is {asked}, but the model's context is {model.max_positions} tokens")
    cache = model.cache_sizes(dtype, asked, peers.count).for_batches(options.max_batch)
    least_pages = cache.context_pages if asked else 1
    on_gpu = device.type == "cuda"
    working_bytes = (GPU_WORKING_BYTES if on_gpu else _CPU_WORKING_BYTES) + rope_bytes
    free = free_bytes(device) // (1 if on_gpu else peers.count)  # processes share the host's memory
    # As in vLLM, a given size of the cache overrides a share of the GPU, and the cache fills what the share leaves.
    share = options.gpu_memory_utilization if on_gpu and options.kv_cache_gb is None else None
    free = peers.least(min(free, int(share * torch.cuda.mem_get_info(device)[1])) if share else free)
    weight_bytes = -peers.least(-weight_bytes)

    least_bytes = cache.size_bytes(least_pages, LEAST_SLOTS)
    if options.kv_cache_gb is not None:
        budget_bytes = round(min(options.kv_cache_gb * _GB, sys.maxsize))
        if budget_bytes < least_bytes:
            needs = f"max_model_len={asked}" if asked else "one page"
            needs += " with the recurrent state" if cache.slot_bytes else ""
            raise MonolaneError(f"kv_cache_gb={options.kv_cache_gb:g} is too small: {needs} needs {_gb(least_bytes)}")
    else:
        wanted = free if share else cache.default_bytes
        wanted = max(wanted, _GPU_MIN_POOL_BYTES) if on_gpu else min(wanted, _CPU_MAX_POOL_BYTES)
        budget_bytes = max(least_bytes, min(wanted, free - weight_bytes - working_bytes))
    pages, slots = cache.split(budget_bytes, least_pages)

    needed = weight_bytes + cache.size_bytes(pages, slots) + working_bytes
    if needed > free:
        setting = "kv_cache_gb" if options.kv_cache_gb else "max_model_len"
        helps = weight_bytes + cache.size_bytes(1, LEAST_SLOTS) + working_bytes <= free
        state = f"{_gb(cache.size_bytes(0, slots))} of recurrent state, " if slots else ""
        allowed = f" under gpu_memory_utilization={share:g}" if share else ""
        subject = "it" if peers.count == 1 else f"each of its {peers.count} ranks"
        raise MonolaneError(
            f"the model does not fit in {'GPU' if on_gpu else 'host'} memory: {subject} needs {_gb(needed)} "
            f"({_gb(weight_bytes)} of weights, {_gb(cache.size_bytes(pages, 0))} of KV cache, {state}"
            f"{_gb(working_bytes)} to work in) and {_gb(free)} is free{allowed}"
            f"{f'; lower {setting}' if helps else ''}"
        )
    capacity = cache.capacity(pages, slots)
    if not rope_bytes and (rope_bytes := extra_rope_bytes(model, capacity.max_positions)):  # known only now
        return _plan_beside(model, dtype, options, device, peers, weight_bytes, rope_bytes)
    return capacity


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()  # what an earlier model left in PyTorch's allocator is free too
        if not _shares_host_memory(device):  # one that does counts the file cache as used, though that gives way
            return torch.cuda.mem_get_info(device)[0]
    limits = [sys.maxsize]  # each system has only some of these sources
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, ValueError):
        limits.append(_figure("/proc/meminfo", "MemAvailable") * 1024)
    with suppress(OSError, ValueError):  # a container's limit; its file cache gives way, so only `anon` counts
        limits.append(
            int(Path("/sys/fs/cgroup/memory.max").read_text()) - _figure("/sys/fs/cgroup/memory.stat", "anon")
        )
    return min(limits)


def _shares_host_memory(device: torch.device) -> bool:
    """As the CPU does, and DGX Spark's GPU."""
    return device.type != "cuda" or bool(torch.cuda.get_device_properties(device).is_integrated)


def _figure(path: str, key: str) -> int:
    line = re.search(rf"^{key}:? +(\d+)", Path(path).read_text(), re.MULTILINE)
    return int(line[1] if line else "")


def _gb(size_bytes: int) -> str:
    return f"{size_bytes / _GB:,.2f} GB" if size_bytes >= _GB // 10 else f"{size_bytes / _GB:.2g} GB"
