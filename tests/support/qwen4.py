"""Qwen4's quantised releases in small: the routed experts, and an n-gram table with one scale for all its shards."""

import torch
from safetensors.torch import load_file, save_file

from tests.support.quantized import PLAIN, write_quantized

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
KEPT = ("lm_head", "linear_attn", "self_attn", "shared_expert", "hyper_connection", ".ple.")
_VARIANTS = {"fp8": "block-fp8-32", "nvfp4": "modelopt-nvfp4"}


def write_release(folder, coding, family="qwen4_exp", **settings):
    """The folder `PLAIN` inside it has the weights that the codes stand for."""
    write_quantized(folder, _VARIANTS[coding], family, skip=KEPT, **settings)
    stored, plain = (load_file(each / "model.safetensors") for each in (folder, folder / PLAIN))
    generator, factor = torch.Generator().manual_seed(0), torch.tensor(3 / 256)
    for name in [name for name in stored if ".ngram_embedding.shard_" in name]:
        table = name.partition(".shard_")[0]
        if coding == "fp8":
            stored[name] = (plain[name] / factor).clamp(-448, 448).to(torch.float8_e4m3fn)
            stored[f"{table}.weight_scale"], plain[name] = factor.bfloat16().view(1), stored[name].float() * factor
            continue
        codes = torch.randint(16, plain[name].shape, generator=generator)
        scales = (64 * torch.rand(len(codes), codes.shape[1] // 16, generator=generator)).to(torch.float8_e4m3fn)
        stored[name], stored[f"{name}_scale"] = (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8), scales
        stored[f"{table}.weight_scale_2"] = factor
        plain[name] = _E2M1[codes] * scales.float().repeat_interleave(16, dim=1) * factor
    for tensors, each in ((stored, folder), (plain, folder / PLAIN)):
        save_file(
            {name: values.clone() for name, values in tensors.items()}, each / "model.safetensors", {"format": "pt"}
        )
    return folder
