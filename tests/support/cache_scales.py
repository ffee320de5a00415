"""Scales for an FP8 KV cache, added to a checkpoint that is one file."""

import torch
from safetensors.torch import load_file, save_file


def add_tensors(folder, tensors):
    path = folder / "model.safetensors"
    save_file({name: each.clone() for name, each in load_file(path).items()} | tensors, path)
    return folder


def add_cache_scales(folder, kv_heads=2):
    """Each layer and head gets its own. They are far from 1 and from one another, and the least saturate."""
    generator = torch.Generator().manual_seed(0)
    modules = [
        name.removesuffix(".k_proj.weight")
        for name in load_file(folder / "model.safetensors")
        if name.endswith(".k_proj.weight")
    ]
    draws = {f"{module}.{part}_scale": torch.rand(kv_heads, generator=generator) for module in modules for part in "kv"}
    return add_tensors(folder, {name: 0.007 * 30**draw for name, draw in draws.items()})
